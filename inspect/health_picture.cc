#include <algorithm>

#include "lacuna/inspect/detail/axes.h"
#include "lacuna/inspect/detail/markup.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/inspect/health.h"
#include "lacuna/io/detail/files.h"

namespace lacuna {

using namespace detail;

namespace {

std::string mark(double x, double y, bool is_gradient, const char* colour) {
  return text("<circle cx='", pixels(x), "' cy='", pixels(y), "' r='4' fill='", is_gradient ? colour : "none",
              "' stroke='", is_gradient ? colour : "#59637a", "'/>");
}

}  // namespace

std::string to_svg(const HealthReport& report) {
  const OpScope scope("to_svg");
  constexpr std::size_t kLongestName = 48;
  const auto count = std::ssize(report.parameters);
  std::vector<double> norms;
  Axis names{{}, "", true};
  for (const ParameterHealth& row : report.parameters) {
    norms.insert(norms.end(), {row.weight_norm, row.gradient_norm});
    names.ticks.push_back({(static_cast<double>(names.ticks.size()) + 0.5) / count, shortened(row.name, kLongestName)});
  }
  std::erase_if(norms, [](double norm) { return !Scale::can_show(norm, true); });
  const Scale scale(norms, true);
  const Axis sizes{scale.ticks(), "norm", true};
  const Frame frame{names.width(), 30, 440, count * kPlotLine};
  const int64_t right = frame.left + frame.width;
  std::string svg = svg_start(right + 216, frame.top + frame.height + sizes.height(), kPlotFont) +
                    names.left_of(frame) + sizes.below(frame) + outline_of(frame) +
                    mark(frame.left + 4, 16, false, kBlue) + label_at(frame.left + 14, 16, "weight") +
                    mark(frame.left + 84, 16, true, kBlue) + label_at(frame.left + 94, 16, "gradient") +
                    label_at(right + 80, 16, "idle rows", Anchor::end);
  for (int64_t i = 0; i < count; ++i) {
    const ParameterHealth& row = report.parameters[i];
    const double y = frame.top + names.ticks[i].share * frame.height;
    for (const bool is_gradient : {false, true}) {
      const double norm = is_gradient ? row.gradient_norm : row.weight_norm;
      if (Scale::can_show(norm, true))
        svg += mark(frame.left + scale.share_of(norm) * frame.width, y, is_gradient, row.fault.empty() ? kBlue : kRed);
    }
    svg += text(label_at(right + 80, y, spelled(100 * row.idle_rows, 3) + "%", Anchor::end), "<g fill='", kRed, "'>",
                label_at(right + 96, y, row.fault), "</g>\n");
  }
  return svg + "</svg>\n";
}

void save_svg(const std::filesystem::path& path, const HealthReport& report) {
  const OpScope scope("save_svg");
  write_file(path, to_svg(report));
}

}  // namespace lacuna
