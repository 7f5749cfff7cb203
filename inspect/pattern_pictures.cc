#include "lacuna/inspect/pattern_pictures.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "lacuna/inspect/detail/markup.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/io/detail/files.h"
#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

/// The matrices that are shown, cut into cells.
struct Picture {
  static constexpr double kEmpty = -1;

  Picture(const Shape& whole, PictureOptions options) : shape(whole), matrices(leading(whole, 2).numel()) {
    require(options.most_cells >= 1 && options.most_cells <= 1024 && options.most_matrices >= 1,
            "most_cells must be from 1 to 1024 and most_matrices positive, but they are ", options.most_cells, " and ",
            options.most_matrices);
    side = std::max<int64_t>(1, ceil_div(std::max(shape[-2], shape[-1]), options.most_cells));
    rows = ceil_div(shape[-2], side);
    columns = ceil_div(shape[-1], side);
    shown = std::min<int64_t>(matrices, options.most_matrices);
    require_memory(Device::cpu(), shown, rows * columns * int64_t{sizeof(double)});
    shades.assign(shown * rows * columns, kEmpty);
  }

  double& at(int64_t matrix, int64_t row, int64_t column) { return shades[(matrix * rows + row) * columns + column]; }
  double at(int64_t matrix, int64_t row, int64_t column) const {
    return shades[(matrix * rows + row) * columns + column];
  }
  std::string label(int64_t matrix) const {
    return shape.size() > 2 ? text(coordinates(matrix, leading(shape, 2))) : "";
  }
  std::string caption(int64_t nnz) const {
    return text(shape, ", ", nnz, " entries", side > 1 ? text("; a cell is ", side, " x ", side) : "",
                shown < matrices ? text("; ", matrices - shown, " more matrices are not shown") : "");
  }

  Shape shape;
  int64_t matrices, shown, side, rows, columns;
  std::vector<double> shades;  // From 0 to 1, or kEmpty.
};

/// By way of the runs, so that the cost does not follow the entries.
Picture fill_of(const Pattern& pattern, PictureOptions options) {
  Picture picture(pattern.shape(), options);
  const int64_t height = picture.shape[-2], width = picture.shape[-1], side = picture.side;
  const RunRows& runs = pattern.impl().runs();
  for (int64_t matrix = 0; matrix < picture.shown; ++matrix) {
    for (int64_t top = 0; top < height; top += side) {
      std::vector<int64_t> counts(picture.columns);
      const int64_t bottom = std::min(height, top + side);
      for (int64_t row = top; row < bottom; ++row) {
        for (const Run& run : runs[matrix * height + row]) {
          for (int64_t cell = run.first / side; cell <= run.last() / side; ++cell)
            counts[cell] += std::max(0, run.within(cell * side, (cell + 1) * side).count);
        }
      }
      for (int64_t cell = 0; cell < picture.columns; ++cell) {
        const int64_t area = (bottom - top) * std::min(side, width - cell * side);
        if (counts[cell] > 0)
          picture.at(matrix, top / side, cell) = static_cast<double>(counts[cell]) / static_cast<double>(area);
      }
    }
  }
  return picture;
}

Picture values_of(const CsrTensor& x, PictureOptions options) {
  Picture picture(x.shape(), options);
  if (picture.shades.empty()) return picture;
  const Pattern pattern = x.pattern();
  const Csr& csr = pattern.impl().csr(Device::cpu());
  const int64_t own = pattern.impl().matrices, height = picture.shape[-2];
  const Tensor members = reshaped(x.values(), {picture.matrices / own, x.nnz()});
  const std::vector<double> values = narrowed(members, 0, 0, ceil_div(picture.shown, own)).to_vector<double>();
  const auto* columns = csr.columns.data<int32_t>();
  for (int64_t matrix = 0; matrix < picture.shown; ++matrix) {
    const int64_t* offsets = csr.offsets.data<int64_t>() + matrix % own * height;
    const double* member = values.data() + matrix / own * x.nnz();
    const double largest =
        std::max(std::numeric_limits<double>::min(), largest_finite({member + offsets[0], member + offsets[height]}));
    for (int64_t row = 0; row < height; ++row) {
      for (int64_t entry = offsets[row]; entry < offsets[row + 1]; ++entry) {
        double& shade = picture.at(matrix, row / picture.side, columns[entry] / picture.side);
        shade = std::max(shade, std::fmin(1.0, std::abs(member[entry]) / largest));
      }
    }
  }
  return picture;
}

/// One path for each shade, with neighbouring cells joined.
std::string cell_paths(const Picture& picture, int64_t matrix) {
  constexpr int kLevels = 12;
  const auto level_at = [&](int64_t row, int64_t column) {
    const double shade = picture.at(matrix, row, column);
    return shade == Picture::kEmpty ? -1 : std::lround(shade * kLevels);
  };
  std::map<int64_t, std::string> outlines;
  for (int64_t row = 0; row < picture.rows; ++row) {
    for (int64_t begin = 0, end = 0; begin < picture.columns; begin = end) {
      while (end < picture.columns && level_at(row, end) == level_at(row, begin)) ++end;
      if (level_at(row, begin) >= 0)
        outlines[level_at(row, begin)] += text("M", begin, " ", row, "h", end - begin, "v1H", begin, "z");
    }
  }
  std::string paths;
  for (const auto& [level, outline] : outlines) {
    paths += text("<path fill-opacity='", spelled(0.14 + 0.86 * static_cast<double>(level) / kLevels, 2), "' d='",
                  outline, "'/>");
  }
  return paths;
}

std::string svg_of(const Picture& picture, int64_t nnz) {
  constexpr int64_t kSide = 256, kMargin = 8, kLine = 18, kPerRow = 4, kLetter = 7;
  const int64_t cell = std::clamp<int64_t>(kSide / std::max<int64_t>({picture.rows, picture.columns, 1}), 1, 24);
  const int64_t heading = picture.shape.size() > 2 ? kLine : 0;
  const int64_t step_x = picture.columns * cell + kMargin, step_y = picture.rows * cell + kMargin + heading;
  const std::string caption = picture.caption(nnz);
  const int64_t width =
      kMargin + std::max(std::min(picture.shown, kPerRow) * step_x, kLetter * std::ssize(caption) + kMargin);
  const int64_t height = kMargin + ceil_div(picture.shown, kPerRow) * step_y + kLine;
  std::string svg = svg_start(width, height, 11);
  for (int64_t matrix = 0; matrix < picture.shown; ++matrix) {
    const int64_t x = kMargin + matrix % kPerRow * step_x, y = kMargin + matrix / kPerRow * step_y + heading;
    if (heading > 0) svg += text("<text x='", x, "' y='", y - 5, "'>", picture.label(matrix), "</text>");
    svg += text("<g transform='translate(", x, " ", y, ") scale(", cell,
                ")' fill='#1f4fa8' shape-rendering='crispEdges'><rect width='", picture.columns, "' height='",
                picture.rows, "' fill='#f6f5f0'/>", cell_paths(picture, matrix), "</g>\n");
  }
  return svg + text("<text x='", kMargin, "' y='", height - kMargin, "'>", caption, "</text></svg>\n");
}

}  // namespace

std::string to_text(const Pattern& pattern, PictureOptions options) {
  const OpScope scope("to_text");
  const Picture picture = fill_of(pattern, options);
  std::string lines = picture.caption(pattern.nnz()) + '\n';
  for (int64_t matrix = 0; matrix < picture.shown; ++matrix) {
    if (picture.shape.size() > 2) lines += picture.label(matrix) + '\n';
    for (int64_t row = 0; row < picture.rows; ++row, lines += '\n') {
      for (int64_t column = 0; column < picture.columns; ++column) {
        const double shade = picture.at(matrix, row, column);
        if (column > 0) lines += ' ';
        lines += shade == Picture::kEmpty ? '.' : ":+*#"[static_cast<int>(3 * shade)];
      }
    }
  }
  return lines;
}

std::string to_svg(const Pattern& pattern, PictureOptions options) {
  const OpScope scope("to_svg");
  return svg_of(fill_of(pattern, options), pattern.nnz());
}

std::string to_svg(const CsrTensor& matrix, PictureOptions options) {
  const OpScope scope("to_svg");
  return svg_of(values_of(matrix, options), matrix.nnz());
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
