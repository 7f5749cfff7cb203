// Gradients that add up over all the rows do not collect the rounding of a 16-bit output.

#include "lacuna/sparse/attention/route/control.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(AttentionSums);

double error_in_norm(const Tensor& found, const Tensor& expected) {
  return sqrt(sum(pow(to(found, DType::f64) - expected, 2)) / sum(expected * expected)).item<double>();
}

/// The gradient of the leaf behind some options, with q, k and v in a 16-bit dtype, against that in float64.
/// It is the worse of two routes.
double error_of_gradient(const Tensor& leaf, const Pattern& pattern, DType dtype,
                         const std::function<AttentionOptions(const Tensor&)>& options_of) {
  const Tensor x = randn({4, 2, pattern.shape()[0], 32}, {dtype, leaf.device()});
  const auto gradient = [&](DType narrow, DType wide) {
    const Tensor own = to(leaf, wide).requires_grad(true), inputs = to(x, narrow);
    return grad(attention(inputs[0], inputs[1], inputs[2], pattern, options_of(own)), {own}, {.seed = inputs[3]})[0];
  };
  const Tensor expected = gradient(DType::f64, DType::f64);
  const double usual = error_in_norm(gradient(dtype, DType::f32), expected);
  const detail::RouteControl by_rows{detail::Route()};
  return std::max(usual, error_in_norm(gradient(dtype, DType::f32), expected));
}

TEST_P(AttentionSums, GatesBehindABiasByKey) {
  const Pattern pattern = patterns::causal(8192) & patterns::window(8192, 64);
  for (const DType dtype : {DType::bf16, DType::f16}) {
    EXPECT_LT(error_of_gradient(rand({2, 1, 8192}, device()) / 8, pattern, dtype,
                                [](const Tensor& gates) { return AttentionOptions{.bias = cumsum(gates, -1)}; }),
              0.002);
  }
}

TEST_P(AttentionSums, SlopesOfDistantKeys) {
  const auto far_away = [](const Tensor& slopes) {
    return AttentionOptions{.alibi_slopes = slopes, .query_offset = 5000};
  };
  EXPECT_LT(error_of_gradient(tensor({0.1F, 0.02F}, device()), patterns::window(256, 16), DType::bf16, far_away), 0.01);
}

}  // namespace
}  // namespace lacuna::test
