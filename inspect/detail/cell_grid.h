#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lacuna/tensor/shape.h"

namespace lacuna::detail {

/// The first few of some matrices, cut into square cells.
struct CellGrid {
  CellGrid(const Shape& whole, int most_cells, int most_matrices);

  /// Empty where the cell holds no entry.
  std::optional<double>& at(int64_t matrix, int64_t row, int64_t column) {
    return cells[(matrix * rows + row) * columns + column];
  }
  std::optional<double> at(int64_t matrix, int64_t row, int64_t column) const {
    return cells[(matrix * rows + row) * columns + column];
  }
  /// Gives the element's cell this value, unless it has one of larger size or one that is not finite.
  void keep_largest(int64_t matrix, int64_t row, int64_t column, double value);

  std::string name_of(int64_t matrix) const;
  /// What the picture leaves out, with "; " before each part.
  std::string omissions() const;

  Shape shape;
  int64_t matrices, shown, side, rows, columns;
  std::vector<std::optional<double>> cells;
};

struct GridLabels {
  std::string title = {}, caption = {}, x = {}, y = {};
  std::vector<std::string> columns = {}, rows = {};
  bool has_colour_bar = true;
};

/// All the matrices share one scale of colours.
std::string draw_grid(const CellGrid& grid, const GridLabels& labels);

}  // namespace lacuna::detail
