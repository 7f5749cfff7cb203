#include "lacuna/inspect/detail/tape_view.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "lacuna/inspect/detail/markup.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

constexpr int64_t kRowHeight = 24, kLaneWidth = 14, kMargin = 14, kLetterWidth = 8;

/// As in a graph of commits: a tensor keeps a lane from its row down to its last reader's.
struct Lanes {
  explicit Lanes(const TapeView& view) {
    for (int64_t row = 0; row < std::ssize(view.rows); ++row) {
      row_of[view.rows[row].tensor] = last_use[view.rows[row].tensor] = row;
      for (const std::size_t input : view.rows[row].sources) last_use[input] = row;
    }
    std::set<int64_t> free;
    std::multimap<int64_t, int64_t> busy_until;
    for (int64_t row = 0; row < std::ssize(view.rows); ++row) {
      while (!busy_until.empty() && busy_until.begin()->first <= row)
        free.insert(busy_until.extract(busy_until.begin()).mapped());
      const std::size_t tensor = view.rows[row].tensor;
      lane_of[tensor] = free.empty() ? count++ : free.extract(free.begin()).value();
      busy_until.emplace(last_use[tensor], lane_of[tensor]);
    }
  }

  int64_t x(std::size_t tensor) const { return kMargin + kLaneWidth * lane_of.at(tensor); }
  int64_t y(std::size_t tensor) const { return kMargin + kRowHeight * row_of.at(tensor); }

  std::map<std::size_t, int64_t> row_of, lane_of, last_use;
  int64_t count = 0;
};

const char* colour_of(const Lanes& lanes, std::size_t tensor) {
  constexpr std::array kColours{"#1f4fa8", "#c2571a", "#1d7d58", "#8a3fa3", "#a6800a", "#14808f"};
  return kColours[lanes.lane_of.at(tensor) % kColours.size()];
}

std::string edge(const TapeView& view, const Lanes& lanes, std::size_t from, std::size_t to) {
  const int64_t x = lanes.x(from), bottom = lanes.y(to);
  return text("<path d='M", x, " ", lanes.y(from), "V", bottom - kRowHeight / 2, "Q", x, " ", bottom, " ", lanes.x(to),
              " ", bottom, "' stroke='", colour_of(lanes, from),
              view.tape.tensors()[from].requires_grad ? "'" : "' stroke-dasharray='2 3'", "/>");
}

}  // namespace

std::string short_location(SourceLocation location) {
  const std::string whole = text(location);
  return whole.substr(whole.rfind('/') + 1);
}

TapeView::TapeView(const Tape& whole, TapePictureOptions options)
    : tape(whole), first_op(whole.size() - std::min(whole.size(), options.most_ops)) {
  require(options.most_ops > 0, "most_ops must be positive");
  std::set<std::size_t> placed;
  for (std::size_t op = first_op; op < tape.size(); ++op) {
    for (const std::size_t input : tape[op].inputs) {
      if (placed.insert(input).second) rows.push_back({input, nullptr});
    }
    // A line from each input to each output could take quadratic room, so only the first output has them all.
    constexpr std::size_t kMostRepeated = 8;
    std::span<const std::size_t> sources = tape[op].inputs;
    for (const std::size_t output : tape[op].outputs) {
      placed.insert(output);
      rows.push_back({output, &tape[op], sources});
      sources = sources.first(std::min(sources.size(), kMostRepeated));
    }
  }
  if (first_op > 0)
    notice = text("The first ", first_op, " of ", tape.size(), " ops are not shown; raise most_ops to see them.");
  if (tape.size() == 0) notice = "No op was recorded on the way to this tensor.";
}

std::string TapeView::origin(const Row& row) const {
  const TapeTensor& tensor = tape.tensors()[row.tensor];
  if (row.op != nullptr) return row.op->kernel.empty() ? row.op->name : row.op->name + " (" + row.op->kernel + ")";
  return tensor.producer ? "earlier" : tensor.requires_grad ? "learnable" : "constant";
}

std::string draw_tape(const TapeView& view, bool with_room) {
  constexpr std::size_t kLongest = 40;
  constexpr int64_t kRoom = 12;
  const Lanes lanes(view);
  std::vector<std::array<std::string, 4>> cells;
  std::array<int64_t, 4> widths{};
  for (const TapeView::Row& row : view.rows) {
    const TapeTensor& tensor = view.tape.tensors()[row.tensor];
    cells.push_back({shortened(tensor.name, kLongest), shortened(view.origin(row), kLongest), text(tensor.shape),
                     row.op == nullptr ? "" : shortened(short_location(row.op->location), kLongest)});
    for (std::size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], std::ssize(cells.back()[i]) + 2);
  }
  std::array<int64_t, 5> starts{kMargin + kLaneWidth * lanes.count + 4};
  for (std::size_t i = 0; i < widths.size(); ++i) starts[i + 1] = starts[i] + kLetterWidth * widths[i];
  const int64_t width = std::max(starts.back() + (with_room ? kLetterWidth * kRoom : 0),
                                 kMargin + kLetterWidth * std::ssize(view.notice));
  const int64_t bottom = kMargin + kRowHeight * std::ssize(view.rows);

  std::string labels, edges, dots;
  for (std::size_t i = 0; i < view.rows.size(); ++i) {
    const auto [tensor, op, sources] = view.rows[i];
    const int64_t y = lanes.y(tensor);
    const auto label = [&](std::size_t column, const char* style, const std::string& words) {
      return text("<text x='", starts[column], "' y='", y + 4, "'", style, ">", xml_escaped(words), "</text>");
    };
    constexpr const char* kFaint = " fill='#66708a'";
    labels += text("<g id='t", tensor, "'><rect y='", y - kRowHeight / 2, "' width='", width, "' height='", kRowHeight,
                   "' fill='#fff'/>", label(0, "", cells[i][0]),
                   label(1, op != nullptr ? " font-weight='bold'" : kFaint, cells[i][1]), label(2, "", cells[i][2]),
                   label(3, kFaint, cells[i][3]), with_room ? label(4, " class='norm'", "") : "", "</g>\n");
    for (const std::size_t input : sources) edges += edge(view, lanes, input, tensor);
    dots += text("<circle cx='", lanes.x(tensor), "' cy='", y, "' r='4.5' stroke='", colour_of(lanes, tensor),
                 "' fill='", op != nullptr ? colour_of(lanes, tensor) : "#fff", "'/>");
  }
  return svg_start(width, bottom + (view.notice.empty() ? 4 - kRowHeight / 2 : kRowHeight / 2), 13) + labels +
         "<g fill='none' stroke-width='1.8' pointer-events='none'>" + edges + "\n" + dots + "</g>\n" +
         (view.notice.empty() ? "" : text("<text x='", kMargin, "' y='", bottom + 4, "'>", view.notice, "</text>")) +
         "</svg>\n";
}

}  // namespace lacuna::detail
