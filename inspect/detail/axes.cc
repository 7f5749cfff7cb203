#include "lacuna/inspect/detail/axes.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "lacuna/inspect/detail/markup.h"
#include "lacuna/inspect/detail/numbers.h"

namespace lacuna::detail {
namespace {

constexpr int kTickLength = 4, kGap = 8;

/// The least of 1, 2 or 5 times a power of ten that cuts the length into at most seven parts.
long double round_step(long double length) {
  const long double power = std::pow(10.0L, std::floor(std::log10(length / 7)));
  for (const int factor : {1, 2, 5}) {
    if (length <= 7 * factor * power) return factor * power;
  }
  return 10 * power;
}

std::vector<double> multiples(long double step, long double low, long double high) {
  std::vector<double> values;
  for (auto count = static_cast<int64_t>(std::ceil(low / step)); count * step <= high; ++count)
    values.push_back(static_cast<double>(count * step));
  return values;
}

std::string line(double x, double y, char direction, int64_t length, const char* colour) {
  return text("<path d='M", pixels(x), " ", pixels(y), direction, length, "' stroke='", colour, "'/>");
}

constexpr const char *kGridColour = "#e4e7ee", *kTickColour = "#59637a";

}  // namespace

std::string outline_of(const Frame& frame) {
  return text("<rect x='", frame.left, "' y='", frame.top, "' width='", frame.width, "' height='", frame.height,
              "' fill='none' stroke='", kTickColour, "'/>\n");
}

Scale::Scale(std::span<const double> values, bool is_logarithmic) : is_logarithmic_(is_logarithmic) {
  if (values.empty()) return;
  const auto [least, greatest] = std::ranges::minmax(values);
  low_ = is_logarithmic ? std::log10(least) : least;
  high_ = is_logarithmic ? std::log10(greatest) : greatest;
  // Ticks could not tell the ends of a shorter range apart.
  const long double size = std::max<long double>({std::abs(low_), std::abs(high_), is_logarithmic ? 1.0L : 0.0L});
  const long double margin = high_ - low_ > 1e-6 * size ? (high_ - low_) / 32 : size > 0 ? size / 8 : 1;
  low_ -= margin;
  high_ += margin;
}

bool Scale::can_show(double value, bool is_logarithmic) {
  return std::isfinite(value) && (!is_logarithmic || value > 0);
}

double Scale::share_of(double value) const {
  return static_cast<double>(((is_logarithmic_ ? std::log10(value) : value) - low_) / (high_ - low_));
}

std::vector<Tick> Scale::ticks() const {
  std::vector<double> values;
  if (!is_logarithmic_) {
    values = multiples(round_step(high_ - low_), low_, high_);
  } else if (high_ - low_ < 1) {
    const long double low = std::pow(10.0L, low_), high = std::pow(10.0L, high_);
    values = multiples(round_step(high - low), low, high);
  } else {
    for (const double power : multiples(std::max(round_step(high_ - low_), 1.0L), low_ - 1, high_)) {
      values.push_back(std::pow(10, power));
      if (high_ - low_ < 2.5) values.insert(values.end(), {2 * values.back(), 5 * values.back()});
    }
  }
  std::vector<Tick> ticks;
  for (const double value : values) {
    if (can_show(value, is_logarithmic_) && share_of(value) >= 0 && share_of(value) <= 1)
      ticks.push_back({share_of(value), spelled(value, is_logarithmic_ && high_ - low_ >= 1 ? 4 : 8)});
  }
  return ticks;
}

std::string label_at(double x, double y, const std::string& words, Anchor anchor, bool is_upright) {
  constexpr std::array kAnchors{"", " text-anchor='middle'", " text-anchor='end'"};
  if (words.empty()) return "";
  return text("<text transform='translate(", pixels(x), " ", pixels(y), is_upright ? ") rotate(-90)'" : ")'", " y='4'",
              kAnchors[static_cast<std::size_t>(anchor)], " xml:space='preserve'>", xml_escaped(words), "</text>");
}

std::string title_at(double x, const std::string& words) {
  return words.empty() ? "" : "<g font-weight='bold'>" + label_at(x, 14, words) + "</g>\n";
}

int64_t width_of_label(const std::string& words) { return kPlotLetter * static_cast<int64_t>(letter_count(words)); }

int64_t width_of_labels(const std::vector<Tick>& ticks) {
  int64_t width = 0;
  for (const Tick& tick : ticks) width = std::max(width, width_of_label(tick.label));
  return width;
}

int64_t Axis::width() const { return width_of_labels(ticks) + 2 * kGap + (name.empty() ? 0 : kPlotLine); }

int64_t Axis::height() const {
  return (is_upright ? width_of_labels(ticks) : kPlotFont) + 2 * kGap + (name.empty() ? 0 : kPlotLine);
}

std::string Axis::left_of(const Frame& frame) const {
  std::string svg;
  for (const auto& [share, label] : ticks) {
    const double y = frame.top + share * frame.height;
    svg += (has_grid ? line(frame.left, y, 'h', frame.width, kGridColour) : "") +
           line(frame.left, y, 'h', -kTickLength, kTickColour) + label_at(frame.left - kGap, y, label, Anchor::end);
  }
  return svg + label_at(frame.left - width() + 12, frame.top + frame.height / 2.0, name, Anchor::middle, true) + '\n';
}

std::string Axis::below(const Frame& frame) const {
  const int64_t bottom = frame.top + frame.height;
  std::string svg;
  for (const auto& [share, label] : ticks) {
    const double x = frame.left + share * frame.width;
    svg += (has_grid ? line(x, frame.top, 'v', frame.height, kGridColour) : "") +
           line(x, bottom, 'v', kTickLength, kTickColour) +
           (is_upright ? label_at(x, bottom + kGap, label, Anchor::end, true)
                       : label_at(x, bottom + kGap + 6, label, Anchor::middle));
  }
  return svg + label_at(frame.left + frame.width / 2.0, bottom + height() - 12, name, Anchor::middle) + '\n';
}

std::string pixels(double length) { return spelled(std::round(10 * length) / 10, 12); }

}  // namespace lacuna::detail
