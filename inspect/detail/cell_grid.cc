#include "lacuna/inspect/detail/cell_grid.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "lacuna/inspect/detail/axes.h"
#include "lacuna/inspect/detail/markup.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/tensor/detail/allocator.h"
#include "lacuna/tensor/detail/portable.h"

namespace lacuna::detail {
namespace {

/// Numbers the shades from -kLevels for the reddest to kLevels for the bluest.
class Colours {
 public:
  static constexpr int kLevels = 24, kNotFinite = kLevels + 1, kEmpty = kLevels + 2;

  explicit Colours(const CellGrid& grid) {
    for (const std::optional<double>& cell : grid.cells) {
      if (!cell || !std::isfinite(*cell)) continue;
      largest_ = std::max(largest_, std::abs(*cell));
      is_signed_ = is_signed_ || *cell < 0;
    }
    if (largest_ == 0) largest_ = 1;
  }

  int level_of(std::optional<double> cell) const {
    if (!cell) return kEmpty;
    return std::isfinite(*cell) ? static_cast<int>(std::lround(*cell / largest_ * kLevels)) : kNotFinite;
  }

  /// Zero is not quite the ground's colour, so that an entry differs from none.
  static std::string fill_of(int level) {
    if (level == kNotFinite) return "fill='#000'";
    return text("fill='", level < 0 ? kRed : kBlue, "' fill-opacity='",
                spelled(0.08 + 0.92 * std::abs(level) / kLevels, 2), "'");
  }

  std::string bar(int64_t left, int64_t top) const {
    const int lowest = is_signed_ ? -kLevels : 0;
    const double step = static_cast<double>(kBarHeight) / (kLevels - lowest + 1);
    std::string svg = text("<g transform='translate(", left, " ", top, ") scale(12 ", spelled(step),
                           ")' shape-rendering='crispEdges'>");
    for (int level = kLevels; level >= lowest; --level)
      svg += text("<rect y='", kLevels - level, "' width='1' height='1' ", fill_of(level), "/>");
    svg += "</g>";
    for (const auto& [share, label] : ticks()) svg += label_at(left + 18, top + share * kBarHeight, label);
    return svg + '\n';
  }

  int64_t bar_width() const { return 24 + width_of_labels(ticks()); }

  static constexpr int64_t kBarHeight = 98;

 private:
  std::vector<Tick> ticks() const {
    return {{0, spelled(largest_, 3)},
            {0.5, spelled(is_signed_ ? 0 : largest_ / 2, 3)},
            {1, spelled(is_signed_ ? -largest_ : 0, 3)}};
  }

  double largest_ = 0;
  bool is_signed_ = false;
};

/// One path for each shade, with neighbouring cells joined.
std::string cell_paths(const CellGrid& grid, int64_t matrix, const Colours& colours) {
  std::map<int, std::string> outlines;
  for (int64_t row = 0; row < grid.rows; ++row) {
    const auto level_at = [&](int64_t column) { return colours.level_of(grid.at(matrix, row, column)); };
    for (int64_t begin = 0, end = 0; begin < grid.columns; begin = end) {
      while (end < grid.columns && level_at(end) == level_at(begin)) ++end;
      if (level_at(begin) != Colours::kEmpty)
        outlines[level_at(begin)] += text("M", begin, " ", row, "h", end - begin, "v1H", begin, "z");
    }
  }
  std::string paths;
  for (const auto& [level, outline] : outlines)
    paths += text("<path ", Colours::fill_of(level), " d='", outline, "'/>");
  return paths;
}

/// As many names, or round numbers, as there is room for.
std::vector<Tick> ticks_for(int64_t count, int64_t side, int64_t length, const std::vector<std::string>& names) {
  constexpr std::size_t kLongestName = 24;
  const int64_t room = names.empty() ? width_of_label(text(count)) + 2 * kPlotLetter : kPlotFont;
  int64_t step = ceil_div(count, std::max<int64_t>(1, length / room));
  if (names.empty()) step = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(step)));
  std::vector<Tick> ticks;
  for (int64_t i = 0; i < count; i += step) {
    ticks.push_back({(static_cast<double>(i) + 0.5) / static_cast<double>(ceil_div(count, side) * side),
                     names.empty() ? text(i) : shortened(names[i], kLongestName)});
  }
  return ticks;
}

}  // namespace

CellGrid::CellGrid(const Shape& whole, int most_cells, int most_matrices)
    : shape(whole), matrices(leading(whole, 2).numel()) {
  require(most_cells >= 1 && most_cells <= 1024 && most_matrices >= 1,
          "most_cells must be from 1 to 1024 and most_matrices positive, but they are ", most_cells, " and ",
          most_matrices);
  side = std::max<int64_t>(1, ceil_div(std::max(shape[-2], shape[-1]), most_cells));
  rows = ceil_div(shape[-2], side);
  columns = ceil_div(shape[-1], side);
  shown = std::min<int64_t>(matrices, most_matrices);
  require_memory(Device::cpu(), shown, rows * columns * int64_t{sizeof(cells[0])});
  cells.resize(shown * rows * columns);
}

void CellGrid::keep_largest(int64_t matrix, int64_t row, int64_t column, double value) {
  std::optional<double>& cell = at(matrix, row / side, column / side);
  if (!cell || std::isnan(value) || std::abs(value) > std::abs(*cell)) cell = value;
}

std::string CellGrid::name_of(int64_t matrix) const {
  return shape.size() > 2 ? text(coordinates(matrix, leading(shape, 2))) : "";
}

std::string CellGrid::omissions() const {
  return text(side > 1 ? text("; a cell is ", side, " x ", side) : "",
              shown < matrices ? text("; ", matrices - shown, " more matrices are not shown") : "");
}

std::string draw_grid(const CellGrid& grid, const GridLabels& labels) {
  constexpr int64_t kSide = 256, kNamedSide = 768, kMargin = 12, kPerRow = 4;
  const int64_t longest = std::max<int64_t>({grid.rows, grid.columns, 1});
  const bool has_names = !labels.rows.empty() || !labels.columns.empty();
  const int64_t cell = std::clamp<int64_t>(
      std::max(kSide / longest, has_names ? std::min<int64_t>(14, kNamedSide / longest) : 1), 1, 24);
  const int64_t wide = grid.columns * cell, high = grid.rows * cell;
  const Axis y_axis{ticks_for(grid.shape[-2], grid.side, high, labels.rows), labels.y};
  Axis x_axis{ticks_for(grid.shape[-1], grid.side, wide, labels.columns), labels.x};
  x_axis.is_upright = !labels.columns.empty() && width_of_labels(x_axis.ticks) > cell;

  const int64_t heading = grid.shape.size() > 2 ? kPlotLine : 0, top = labels.title.empty() ? kMargin : 30;
  const int64_t step_x = y_axis.width() + wide + kMargin, step_y = heading + high + x_axis.height();
  const Colours colours(grid);
  std::string body = title_at(y_axis.width(), labels.title);
  for (int64_t matrix = 0; matrix < grid.shown; ++matrix) {
    const Frame frame{matrix % kPerRow * step_x + y_axis.width(), top + matrix / kPerRow * step_y + heading, wide,
                      high};
    body +=
        text(label_at(frame.left, frame.top - 10, grid.name_of(matrix)), "<g transform='translate(", frame.left, " ",
             frame.top, ") scale(", cell, ")' shape-rendering='crispEdges'>", cell_paths(grid, matrix, colours),
             "</g>\n", outline_of(frame), y_axis.left_of(frame), x_axis.below(frame));
  }
  int64_t width = std::min(grid.shown, kPerRow) * step_x, height = top + ceil_div(grid.shown, kPerRow) * step_y;
  if (labels.has_colour_bar) {
    body += colours.bar(width, top + heading);
    width += colours.bar_width();
    height = std::max(height, top + heading + Colours::kBarHeight + kMargin);
  }
  body += label_at(kMargin, height + 4, labels.caption);
  width =
      std::max({width, 2 * kMargin + width_of_label(labels.caption), y_axis.width() + width_of_label(labels.title)});
  return svg_start(width, height + (labels.caption.empty() ? 0 : kPlotLine), kPlotFont) + body + "</svg>\n";
}

}  // namespace lacuna::detail
