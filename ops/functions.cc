#include "lacuna/ops/functions.h"

#include <numbers>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/select.h"
#include "lacuna/tensor/create.h"

namespace lacuna {

using namespace detail;

// In each rule, g is the gradient of the output, `in` the input and y the output.

Tensor abs(const TensorArg& x) {
  return unary_op("abs", x, Formula::abs, Keep::input, [](auto& g, auto& in) { return g * sign(in); });
}

Tensor sign(const TensorArg& x) {
  return unary_op("sign", x, Formula::sign, Keep::nothing, [](auto& g, auto& /*kept*/) { return zeros_like(g); });
}

Tensor exp(const TensorArg& x) {
  return unary_op("exp", x, Formula::exp, Keep::output, [](auto& g, auto& y) { return g * y; });
}

Tensor expm1(const TensorArg& x) {
  return unary_op("expm1", x, Formula::expm1, Keep::input, [](auto& g, auto& in) { return g * exp(in); });
}

Tensor log(const TensorArg& x) {
  return unary_op("log", x, Formula::log, Keep::input, [](auto& g, auto& in) { return g / in; });
}

Tensor log1p(const TensorArg& x) {
  return unary_op("log1p", x, Formula::log1p, Keep::input, [](auto& g, auto& in) { return g / (1 + in); });
}

Tensor sqrt(const TensorArg& x) {
  return unary_op("sqrt", x, Formula::sqrt, Keep::output, [](auto& g, auto& y) { return g / (2 * y); });
}

Tensor rsqrt(const TensorArg& x) {
  return unary_op("rsqrt", x, Formula::rsqrt, Keep::output, [](auto& g, auto& y) { return -0.5 * g * y * y * y; });
}

Tensor sin(const TensorArg& x) {
  return unary_op("sin", x, Formula::sin, Keep::input, [](auto& g, auto& in) { return g * cos(in); });
}

Tensor cos(const TensorArg& x) {
  return unary_op("cos", x, Formula::cos, Keep::input, [](auto& g, auto& in) { return -g * sin(in); });
}

Tensor erf(const TensorArg& x) {
  return unary_op("erf", x, Formula::erf, Keep::input,
                  [](auto& g, auto& in) { return g * (2 * std::numbers::inv_sqrtpi * exp(-in * in)); });
}

Tensor pow(const TensorArg& base, double exponent) {
  const OpScope scope("pow", base);
  require_float(base, "base");
  const Tensor out =
      exponent == 2 ? evaluate(Formula::multiply, {base, base}) : evaluate(Formula::pow, {base, exponent});
  return record("pow", out, {base}, {base}, [exponent](const RuleContext& c) {
    if (exponent == 0) return Gradients{zeros_like(c.grad)};
    return Gradients{c.grad * exponent * (exponent == 2 ? c.saved[0] : pow(c.saved[0], exponent - 1))};
  });
}

Tensor pow(const TensorArg& base, const Tensor& exponent) {
  const OpScope scope("pow", base);
  const Tensor out = evaluate(Formula::pow, {base, exponent});
  return record("pow", out, {base, exponent}, {base, exponent, out}, [](const RuleContext& c) {
    const Tensor &x = c.saved[0], &p = c.saved[1], &y = c.saved[2];
    // x^0 and 0^p are constant, although the formulas would give 0 * inf there.
    const Tensor at_zero = eq(x, 0);
    return Gradients{
        c.needs(0) ? sum_to(c.grad * p * pow(x, where(at_zero & eq(p, 0), 0, p - 1)), x.shape()) : Tensor(),
        c.needs(1) ? sum_to(c.grad * y * log(where(at_zero, 1, x)), p.shape()) : Tensor()};
  });
}

}  // namespace lacuna
