#include "lacuna/inspect/detail/numbers.h"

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

double norm_of(const Tensor& x) {
  if (!x.defined() || x.numel() == 0) return 0;
  const Tensor wide = packed(alias(x), DType::f64);
  const auto largest = amax(abs(wide)).item<double>();  // Squares of a vanishing gradient would round to 0.
  if (largest == 0 || !std::isfinite(largest)) return largest;
  return largest * std::sqrt(sum(pow(wide / largest, 2)).item<double>());
}

}  // namespace lacuna::detail
