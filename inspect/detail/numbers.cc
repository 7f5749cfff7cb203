#include "lacuna/inspect/detail/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

std::string spelled(double number, int digits) {
  if (std::isnan(number)) return "NaN";
  std::array<char, 32> letters{};
  return {letters.data(),
          std::to_chars(letters.begin(), letters.end(), number + 0.0, std::chars_format::general, digits).ptr};
}

std::string preview(const Tensor& x, std::int64_t most) {
  Tensor corner = x;
  for (int dim = 0; dim < x.dim(); ++dim) {
    const std::int64_t inner = std::max<std::int64_t>(1, product(x.shape(), dim + 1, x.dim()));
    corner = narrowed(corner, dim, 0, std::min(x.size(dim), (most - 1) / inner + 1));
  }
  const std::vector<double> values = corner.to_vector<double>();
  std::string line;
  for (std::int64_t i = 0; i < std::min(most, x.numel()); ++i) line += (i > 0 ? ", " : "") + spelled(values[i]);
  return x.dim() == 0 ? line : "[" + line + (x.numel() > most ? ", ...]" : "]");
}

bool is_small(const Tensor& x) {
  constexpr std::int64_t kLongestSide = 6;
  const std::int64_t columns = x.dim() == 0 ? 1 : x.size(-1), rows = x.dim() < 2 ? 1 : x.size(-2);
  return x.numel() > 0 && x.numel() == rows * columns && std::max(rows, columns) <= kLongestSide;
}

std::vector<std::string> grid_of(const Tensor& x) {
  if (x.dim() == 0) return {spelled(x.item<double>())};
  const auto columns = static_cast<std::size_t>(x.size(-1));
  std::vector<std::string> cells, rows;
  std::vector<std::size_t> widths(columns);
  for (const double value : x.to_vector<double>()) {
    std::size_t& width = widths[cells.size() % columns];
    width = std::max(width, cells.emplace_back(spelled(value)).size());
  }
  for (std::size_t i = 0; i < cells.size(); ++i) {
    const std::size_t column = i % columns;
    if (column == 0) rows.emplace_back("[");
    rows.back() += std::string(widths[column] - cells[i].size(), ' ') + cells[i] + (column + 1 < columns ? "  " : "]");
  }
  return rows;
}

double usual_size(const std::vector<double>& values) {
  long double squares = 0, count = 0;  // Its range holds the square of any double.
  for (const long double value : values) {
    if (!std::isfinite(value)) continue;
    squares += value * value;
    ++count;
  }
  return count == 0 ? 0 : static_cast<double>(std::min(1.0L, std::sqrt(squares / count)));
}

double norm_of(const Tensor& x) {
  if (!x.defined() || x.numel() == 0) return 0;
  const Tensor wide = packed(alias(x), DType::f64);
  const auto largest = amax(abs(wide)).item<double>();  // Squares of a vanishing gradient would round to 0.
  if (largest == 0 || !std::isfinite(largest)) return largest;
  return largest * std::sqrt(sum(pow(wide / largest, 2)).item<double>());
}

}  // namespace lacuna::detail
