#include "lacuna/inspect/detail/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "lacuna/engine/modes.h"
#include "lacuna/engine/record.h"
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

bool is_small(const Tensor& x) {
  constexpr int64_t kLongestSide = 6;
  const int64_t columns = x.dim() == 0 ? 1 : x.size(-1), rows = x.dim() < 2 ? 1 : x.size(-2);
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

double largest_finite(std::span<const double> values) {
  double largest = 0;
  for (const double value : values) largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : largest;
  return largest;
}

double norm_of(const Tensor& x) {
  if (!x.defined() || x.numel() == 0) return 0;
  const Tensor wide = packed(alias(x), DType::f64);
  const auto largest = amax(abs(wide)).item<double>();  // Squares of a vanishing gradient would round to 0.
  if (largest == 0 || !std::isfinite(largest)) return largest;
  return largest * std::sqrt(sum(pow(wide / largest, 2)).item<double>());
}

std::vector<Tensor> weighted_gradients(const std::vector<Tensor>& outs, const std::vector<Tensor>& seeds,
                                       std::vector<Tensor> inputs, const GradOptions& options) {
  const GradMode recording(true);
  std::erase_if(inputs, [](const Tensor& x) { return !x.requires_grad(); });
  const Tensor joined = record("seeds", zeros({}), outs, seeds, [](const RuleContext& c) { return c.saved; });
  if (joined.requires_grad()) return grad(joined, inputs, options);
  for (Tensor& x : inputs) x = zeros_like(x);
  return inputs;
}

}  // namespace lacuna::detail
