#include "lacuna/inspect/close.h"

#include <cmath>
#include <ostream>

#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

double tolerance_for(DType dtype) {
  if (dtype == DType::f64) return 1e-7;
  if (dtype == DType::f32) return 1e-5;
  if (dtype == DType::f16) return 1e-3;
  return dtype == DType::bf16 ? 1.6e-2 : 0;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const CheckResult& result) {
  return stream << (result ? "passed" : "failed") << (result.message.empty() ? "" : ": ") << result.message;
}

CheckResult allclose(const Tensor& actual, const Tensor& expected, const CloseOptions& options) {
  const OpScope scope("allclose");
  require_defined(expected, "the expected tensor");
  if (!actual.defined()) return {false, "the tensor is undefined"};
  const double usual = std::max(tolerance_for(actual.dtype()), tolerance_for(expected.dtype()));
  // Below 2^-14 the numbers of f16 come no closer together.
  const double least_size = actual.dtype() == DType::f16 || expected.dtype() == DType::f16 ? 0x1p-14 : 0;
  const double rtol = options.rtol.value_or(usual);
  const double atol = options.atol.value_or(rtol * std::max(least_size, usual_size(expected.to_vector<double>())));
  require(rtol >= 0 && atol >= 0, "rtol and atol must not be negative, but are ", rtol, " and ", atol);
  if (actual.shape() != expected.shape())
    return {false, text("the shape is ", actual.shape(), ", not ", expected.shape())};

  // A long double holds every i64, as well as every float.
  const auto exactly = [](const Tensor& x) {
    if (is_floating_point(x.dtype())) return x.to_vector<long double>();
    const std::vector<int64_t> whole = x.to_vector<int64_t>();
    return std::vector<long double>(whole.begin(), whole.end());
  };
  const std::vector<long double> found = exactly(actual), wanted = exactly(expected);
  std::size_t differing = 0, worst = 0;
  long double worst_excess = 0;
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (found[i] == wanted[i] || (options.equal_nan && std::isnan(found[i]) && std::isnan(wanted[i]))) continue;
    long double excess = std::abs(found[i] - wanted[i]) - atol - rtol * std::abs(wanted[i]);
    if (std::isnan(excess)) excess = HUGE_VALL;
    if (excess <= 0) continue;
    ++differing;
    if (excess > worst_excess) {
      worst_excess = excess;
      worst = i;
    }
  }
  if (differing == 0) return {true};
  return {false, text(differing, " of ", found.size(), " elements differ; the worst is ",
                      coordinates(worst, actual.shape()), ", which is ", spelled(static_cast<double>(found[worst]), 9),
                      ", not ", spelled(static_cast<double>(wanted[worst]), 9))};
}

}  // namespace lacuna
