#include "lacuna/inspect/detail/cell_grid.h"
#include "lacuna/inspect/plots.h"
#include "lacuna/io/detail/files.h"

namespace lacuna {

using namespace detail;

std::string to_svg(const plots::HeatMap& map) {
  const OpScope scope("to_svg");
  require_defined(map.values, "the heat map's values");
  require(map.values.dim() == 2, "a heat map's values must be [rows, columns], not ", map.values.shape());
  const int64_t rows = map.values.size(0), columns = map.values.size(1);
  require(
      (map.rows.empty() || std::ssize(map.rows) == rows) && (map.columns.empty() || std::ssize(map.columns) == columns),
      "there are names for ", map.rows.size(), " rows and ", map.columns.size(), " columns, but the values are ",
      map.values.shape());
  CellGrid grid(map.values.shape(), 256, 1);
  const std::vector<double> values = map.values.to_vector<double>();
  for (int64_t i = 0; i < std::ssize(values); ++i) grid.keep_largest(0, i / columns, i % columns, values[i]);
  const std::string caption = grid.side > 1 ? text(grid.shape, grid.omissions()) : "";
  return draw_grid(grid, {map.title, caption, map.x_label, map.y_label, map.columns, map.rows});
}

void save_svg(const std::filesystem::path& path, const plots::HeatMap& map) {
  const OpScope scope("save_svg");
  write_file(path, to_svg(map));
}

}  // namespace lacuna
