#include "lacuna/inspect/pattern_pictures.h"

#include <algorithm>

#include "lacuna/inspect/detail/cell_grid.h"
#include "lacuna/io/detail/files.h"
#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

/// By way of the runs, so that the cost does not follow the entries.
CellGrid fill_of(const Pattern& pattern, PictureOptions options) {
  CellGrid grid(pattern.shape(), options.most_cells, options.most_matrices);
  const int64_t height = grid.shape[-2], width = grid.shape[-1], side = grid.side;
  const RunRows& runs = pattern.impl().runs();
  for (int64_t matrix = 0; matrix < grid.shown; ++matrix) {
    for (int64_t top = 0; top < height; top += side) {
      std::vector<int64_t> counts(grid.columns);
      const int64_t bottom = std::min(height, top + side);
      for (int64_t row = top; row < bottom; ++row) {
        for (const Run& run : runs[matrix * height + row]) {
          for (int64_t cell = run.first / side; cell <= run.last() / side; ++cell)
            counts[cell] += std::max(0, run.within(cell * side, (cell + 1) * side).count);
        }
      }
      for (int64_t cell = 0; cell < grid.columns; ++cell) {
        const int64_t area = (bottom - top) * std::min(side, width - cell * side);
        if (counts[cell] > 0)
          grid.at(matrix, top / side, cell) = static_cast<double>(counts[cell]) / static_cast<double>(area);
      }
    }
  }
  return grid;
}

CellGrid values_of(const CsrTensor& x, PictureOptions options) {
  CellGrid grid(x.shape(), options.most_cells, options.most_matrices);
  if (grid.cells.empty()) return grid;
  const Pattern pattern = x.pattern();
  const Csr& csr = pattern.impl().csr(Device::cpu());
  const int64_t own = pattern.impl().matrices, height = grid.shape[-2];
  const Tensor members = reshaped(x.values(), {grid.matrices / own, x.nnz()});
  const std::vector<double> values = narrowed(members, 0, 0, ceil_div(grid.shown, own)).to_vector<double>();
  const auto* columns = csr.columns.data<int32_t>();
  for (int64_t matrix = 0; matrix < grid.shown; ++matrix) {
    const int64_t* offsets = csr.offsets.data<int64_t>() + matrix % own * height;
    const double* member = values.data() + matrix / own * x.nnz();
    for (int64_t row = 0; row < height; ++row) {
      for (int64_t entry = offsets[row]; entry < offsets[row + 1]; ++entry)
        grid.keep_largest(matrix, row, columns[entry], member[entry]);
    }
  }
  return grid;
}

std::string caption_of(const CellGrid& grid, int64_t nnz) {
  return text(grid.shape, ", ", nnz, " entries", grid.omissions());
}

GridLabels labels_of(const CellGrid& grid, int64_t nnz, bool has_colour_bar) {
  return {.caption = caption_of(grid, nnz), .x = "column (key)", .y = "row (query)", .has_colour_bar = has_colour_bar};
}

}  // namespace

std::string to_text(const Pattern& pattern, PictureOptions options) {
  const OpScope scope("to_text");
  const CellGrid grid = fill_of(pattern, options);
  std::string lines = caption_of(grid, pattern.nnz()) + '\n';
  for (int64_t matrix = 0; matrix < grid.shown; ++matrix) {
    if (grid.shape.size() > 2) lines += grid.name_of(matrix) + '\n';
    for (int64_t row = 0; row < grid.rows; ++row, lines += '\n') {
      for (int64_t column = 0; column < grid.columns; ++column) {
        const std::optional<double> shade = grid.at(matrix, row, column);
        if (column > 0) lines += ' ';
        lines += shade ? ":+*#"[static_cast<int>(3 * *shade)] : '.';
      }
    }
  }
  return lines;
}

std::string to_svg(const Pattern& pattern, PictureOptions options) {
  const OpScope scope("to_svg");
  const CellGrid grid = fill_of(pattern, options);
  return draw_grid(grid, labels_of(grid, pattern.nnz(), grid.side > 1));
}

std::string to_svg(const CsrTensor& matrix, PictureOptions options) {
  const OpScope scope("to_svg");
  const CellGrid grid = values_of(matrix, options);
  return draw_grid(grid, labels_of(grid, matrix.nnz(), true));
}

void save_svg(const std::filesystem::path& path, const Pattern& pattern, PictureOptions options) {
  const OpScope scope("save_svg");
  write_file(path, to_svg(pattern, options));
}

void save_svg(const std::filesystem::path& path, const CsrTensor& matrix, PictureOptions options) {
  const OpScope scope("save_svg");
  write_file(path, to_svg(matrix, options));
}

}  // namespace lacuna
