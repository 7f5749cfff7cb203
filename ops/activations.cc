#include "lacuna/ops/activations.h"

#include <numbers>

#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna {

using namespace detail;

namespace {

/// The slope of x times a gate is flat beyond 1000, where its formula could give 0 * inf.
Tensor near_zero(const Tensor& x) { return clamp(x, -1000, 1000); }

}  // namespace

// In each rule, g is the gradient of the output, `in` the input and y the output.

Tensor relu(const TensorArg& x) {
  if (const OpScope scope("relu", x); is_tracing()) {  // fuse() can then keep the signs in place of x.
    const Tensor out = evaluate(Formula::relu, {x});
    return record("relu", out, {x}, {out > 0},
                  [](const RuleContext& c) { return Gradients{where(c.saved[0], c.grad, 0)}; });
  }
  const auto rule = [](auto& g, auto& y) { return where(y > 0, g, 0); };
  return unary_op("relu", x, Formula::relu, Keep::output, rule, Formula::relu_backward);
}

Tensor leaky_relu(const TensorArg& x, double negative_slope) {
  const auto rule = [=](auto& g, auto& in) { return where(in > 0, g, g * negative_slope); };
  return unary_op("leaky_relu", x, Formula::leaky_relu, Keep::input, rule, Formula::leaky_relu_backward,
                  negative_slope);
}

Tensor elu(const TensorArg& x, double alpha) {
  const auto rule = [=](auto& g, auto& in) {
    const Tensor positive = in > 0;
    return g * where(positive, 1, alpha * exp(where(positive, 0, in)));
  };
  return unary_op("elu", x, Formula::elu, Keep::input, rule, Formula::elu_backward, alpha);
}

Tensor sigmoid(const TensorArg& x) {
  const auto rule = [](auto& g, auto& y) { return g * y * (1 - y); };
  return unary_op("sigmoid", x, Formula::sigmoid, Keep::output, rule, Formula::sigmoid_backward);
}

Tensor tanh(const TensorArg& x) {
  const auto rule = [](auto& g, auto& y) { return g * (1 - y * y); };
  return unary_op("tanh", x, Formula::tanh, Keep::output, rule, Formula::tanh_backward);
}

Tensor silu(const TensorArg& x) {
  const auto rule = [](auto& g, auto& in) { return g * sigmoid(in) * (1 + near_zero(in) * sigmoid(-in)); };
  return unary_op("silu", x, Formula::silu, Keep::input, rule, Formula::silu_backward);
}

Tensor softplus(const TensorArg& x) {
  const auto rule = [](auto& g, auto& in) { return g * sigmoid(in); };
  return unary_op("softplus", x, Formula::softplus, Keep::input, rule, Formula::softplus_backward);
}

Tensor gelu(const TensorArg& x) {
  const auto rule = [](auto& g, auto& in) {
    const Tensor u = near_zero(in) / std::numbers::sqrt2;
    return g * ((1 + erf(u)) / 2 + std::numbers::inv_sqrtpi * u * exp(-u * u));
  };
  return unary_op("gelu", x, Formula::gelu, Keep::input, rule, Formula::gelu_backward);
}

Tensor gelu_tanh(const TensorArg& x) {
  const auto rule = [](auto& g, auto& in) {
    // y = x sigmoid(u), with u = sqrt(8 / pi) (in + 0.044715 in^3).
    constexpr double kScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    const Tensor near = near_zero(in);
    const Tensor cubic = 0.044715 * near * near;
    const Tensor u = kScale * near * (1 + cubic);
    return g * sigmoid(u) * (1 + sigmoid(-u) * kScale * near * (1 + 3 * cubic));
  };
  return unary_op("gelu_tanh", x, Formula::gelu_tanh, Keep::input, rule, Formula::gelu_tanh_backward);
}

}  // namespace lacuna
