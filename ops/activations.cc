#include "lacuna/ops/activations.h"

#include <numbers>

#include "lacuna/engine/detail/fused.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/select.h"

namespace lacuna {

using namespace detail;

// In each rule, g is the gradient of the output, `in` the input and y the output.

Tensor relu(const TensorArg& x) {
  return unary_op("relu", x, Formula::relu, Keep::output, [](auto& g, auto& y) {
    return is_grad_enabled() ? where(y > 0, g, 0) : evaluate(Formula::relu_backward, {g, y});
  });
}

Tensor leaky_relu(const TensorArg& x, double negative_slope) {
  const OpScope scope("leaky_relu", x);
  return record("leaky_relu", evaluate(Formula::leaky_relu, {x, negative_slope}), {x}, {x},
                [negative_slope](const RuleContext& c) {
                  return Gradients{where(c.saved[0] > 0, c.grad, c.grad * negative_slope)};
                });
}

Tensor elu(const TensorArg& x, double alpha) {
  const OpScope scope("elu", x);
  return record("elu", evaluate(Formula::elu, {x, alpha}), {x}, {x}, [alpha](const RuleContext& c) {
    const Tensor positive = c.saved[0] > 0;
    return Gradients{c.grad * where(positive, 1, alpha * exp(where(positive, 0, c.saved[0])))};
  });
}

Tensor sigmoid(const TensorArg& x) {
  return unary_op("sigmoid", x, Formula::sigmoid, Keep::output, [](auto& g, auto& y) { return g * y * (1 - y); });
}

Tensor tanh(const TensorArg& x) {
  return unary_op("tanh", x, Formula::tanh, Keep::output, [](auto& g, auto& y) { return g * (1 - y * y); });
}

Tensor silu(const TensorArg& x) {
  return unary_op("silu", x, Formula::silu, Keep::input,
                  [](auto& g, auto& in) { return g * sigmoid(in) * (1 + in * sigmoid(-in)); });
}

Tensor softplus(const TensorArg& x) {
  return unary_op("softplus", x, Formula::softplus, Keep::input, [](auto& g, auto& in) { return g * sigmoid(in); });
}

Tensor gelu(const TensorArg& x) {
  const OpScope scope("gelu", x);
  const auto definition = [](const std::vector<Tensor>& in) {
    return in[0] * (1 + erf(in[0] / std::numbers::sqrt2)) / 2;
  };
  return record("gelu", evaluate(Formula::gelu, {x}), {x}, {x}, [definition](const RuleContext& c) {
    if (is_grad_enabled()) return differentiate_definition(c, 1, definition);
    return Gradients{evaluate(Formula::gelu_backward, {c.grad, c.saved[0]})};
  });
}

Tensor gelu_tanh(const TensorArg& x) {
  return unary_op("gelu_tanh", x, Formula::gelu_tanh, Keep::input, [](auto& g, auto& in) {
    if (!is_grad_enabled()) return evaluate(Formula::gelu_tanh_backward, {g, in});
    // y = x sigmoid(u), with u = sqrt(8 / pi) (in + 0.044715 in^3). The sigmoid is flat beyond 20, and in^3 could
    // overflow.
    constexpr double kScale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    const Tensor near = clamp(in, -20, 20);
    const Tensor cubic = 0.044715 * near * near;
    const Tensor u = kScale * near * (1 + cubic);
    return g * sigmoid(u) * (1 + sigmoid(-u) * kScale * near * (1 + 3 * cubic));
  });
}

}  // namespace lacuna
