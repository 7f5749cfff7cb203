#include "lacuna/ops/functions.h"

#include <numbers>

#include "lacuna/ops/detail/number_annotation.h"
#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna {

using namespace detail;

namespace {

// In each rule, g is the gradient of the output, `in` the input and y the output.

/// For y = x^p. With p < 0 the slope overflows long before y does, so it is not formed by itself.
Tensor base_gradient(const Tensor& g, const Tensor& x, double p) {
  if (p < 0 && !is_grad_enabled()) return evaluate(Formula::times_over, {g, pow(x, p), x}) * p;
  return g * (p == 2 ? x : pow(x, p - 1)) * p;
}

Tensor base_gradient(const Tensor& g, const Tensor& x, const Tensor& p, const Tensor& y) {
  // x^0 is constant, and so is an x^inf that is 0, although the formula would give 0 * inf.
  const Tensor flat = (eq(p, 0) & ~isfinite(evaluate(Formula::divide, {1.0, x}))) | (eq(y, 0) & ~isfinite(p));
  const Tensor factor = where(flat, 0, p), plain = g * (factor * pow(x, where(flat, 0, p - 1)));
  return is_grad_enabled() ? plain : where(p < 0, evaluate(Formula::times_over, {g, y, x}) * factor, plain);
}

Gradients power_gradients(const RuleContext& c) {
  const Tensor g = widened(c.grad), x = widened(c.saved[0]), p = widened(c.saved[1]);
  const Tensor y = g.dtype() == c.grad.dtype() ? c.saved[2] : pow(x, p);
  Gradients gradients(2);
  if (c.needs(0)) gradients[0] = to(sum_to(base_gradient(g, x, p, y), x.shape()), c.grad.dtype());
  if (!c.needs(1)) return gradients;
  // A y of 0 stays so, although its logarithm is infinite, and 0^0 is taken to stay 1.
  const Tensor flat = eq(y, 0) | (eq(x, 0) & eq(p, 0));
  gradients[1] = to(sum_to(g * y * log(where(flat, 1, x)), p.shape()), c.grad.dtype());
  return gradients;
}

/// A function that is constant between its steps.
Tensor stepwise(std::string_view name, const TensorArg& x, Formula formula) {
  const OpScope scope(name, x);
  if (needs_real_numbers(formula) && !is_floating_point(x.dtype())) return clone(x);
  return record(name, evaluate(formula, {x}), {x}, {},
                [](const RuleContext& c) { return Gradients{zeros_like(c.grad)}; });
}

Tensor extreme(std::string_view name, const TensorArg& first, const Tensor& second, Formula formula) {
  const OpScope scope(name, first);
  return record(
      name, evaluate(formula, {first, second}), {first, second}, {first, second}, [formula](const RuleContext& c) {
        return fuse_over(c.grad, [&] {
          const Tensor &a = c.saved[0], &b = c.saved[1];
          const Tensor share = where(eq(a, b), c.grad / 2, c.grad);
          const auto for_input = [&](const Tensor& own, const Tensor& other) {
            return sum_to(where(formula == Formula::maximum ? own < other : own > other, 0, share), own.shape());
          };
          return Gradients{c.needs(0) ? for_input(a, b) : Tensor(), c.needs(1) ? for_input(b, a) : Tensor()};
        });
      });
}

}  // namespace

Tensor sign(const TensorArg& x) { return stepwise("sign", x, Formula::sign); }
Tensor floor(const TensorArg& x) { return stepwise("floor", x, Formula::floor); }
Tensor round(const TensorArg& x) { return stepwise("round", x, Formula::round); }

Tensor abs(const TensorArg& x) {
  const auto rule = [](auto& g, auto& in) { return g * sign(in); };
  return unary_op("abs", x, Formula::abs, Keep::input, rule, Formula::abs_backward);
}

Tensor exp(const TensorArg& x) {
  const auto rule = [](auto& g, auto& y) { return g * y; };
  return unary_op("exp", x, Formula::exp, Keep::output, rule, Formula::multiply);
}

Tensor expm1(const TensorArg& x) {
  const auto rule = [](auto& g, auto& in) { return g * exp(in); };
  return unary_op("expm1", x, Formula::expm1, Keep::input, rule, Formula::expm1_backward);
}

Tensor log(const TensorArg& x) {
  const auto rule = [](auto& g, auto& in) { return g / in; };
  return unary_op("log", x, Formula::log, Keep::input, rule, Formula::divide);
}

Tensor log1p(const TensorArg& x) {
  const auto rule = [](auto& g, auto& in) { return g / (1 + in); };
  return unary_op("log1p", x, Formula::log1p, Keep::input, rule, Formula::log1p_backward);
}

Tensor sqrt(const TensorArg& x) {
  const auto rule = [](auto& g, auto& y) { return g / (2 * y); };
  return unary_op("sqrt", x, Formula::sqrt, Keep::output, rule, Formula::sqrt_backward);
}

Tensor rsqrt(const TensorArg& x) {
  const auto rule = [](auto& g, auto& y) { return -0.5 * g * y * y * y; };
  return unary_op("rsqrt", x, Formula::rsqrt, Keep::output, rule, Formula::rsqrt_backward);
}

Tensor sin(const TensorArg& x) {
  const auto rule = [](auto& g, auto& in) { return g * cos(in); };
  return unary_op("sin", x, Formula::sin, Keep::input, rule, Formula::sin_backward);
}

Tensor cos(const TensorArg& x) {
  const auto rule = [](auto& g, auto& in) { return -g * sin(in); };
  return unary_op("cos", x, Formula::cos, Keep::input, rule, Formula::cos_backward);
}

Tensor erf(const TensorArg& x) {
  const auto rule = [](auto& g, auto& in) { return g * (2 * std::numbers::inv_sqrtpi * exp(-in * in)); };
  return unary_op("erf", x, Formula::erf, Keep::input, rule, Formula::erf_backward);
}

Tensor pow(const TensorArg& base, double exponent) {
  const OpScope scope("pow", base);
  require_float(base, "base");
  const Tensor out = exponent == 2    ? evaluate(Formula::multiply, {base, base})
                     : exponent == 3  ? evaluate(Formula::cube, {base})
                     : exponent == -1 ? evaluate(Formula::divide, {1.0, base})
                                      : evaluate(Formula::pow, {base, exponent});
  Tensor recorded = record("pow", out, {base}, {base}, [exponent](const RuleContext& c) {
    if (exponent == 0) return Gradients{zeros_like(c.grad)};
    if (exponent == 2 && !is_grad_enabled()) return Gradients{evaluate(Formula::square_backward, {c.grad, c.saved[0]})};
    return Gradients{fuse_over(
        c.grad, [&] { return to(base_gradient(widened(c.grad), widened(c.saved[0]), exponent), c.grad.dtype()); })};
  });
  return with_number(std::move(recorded), exponent);
}

Tensor pow(const TensorArg& base, const Tensor& exponent) {
  const OpScope scope("pow", base);
  const Tensor out = evaluate(Formula::pow, {base, exponent});
  return record("pow", out, {base, exponent}, {base, exponent, out},
                [](const RuleContext& c) { return fuse_over(c.grad, [&] { return power_gradients(c); }); });
}

Tensor maximum(const TensorArg& a, const Tensor& b) { return extreme("maximum", a, b, Formula::maximum); }
Tensor minimum(const TensorArg& a, const Tensor& b) { return extreme("minimum", a, b, Formula::minimum); }

Tensor clamp(const TensorArg& x, double low, double high) {
  const OpScope scope("clamp", x);
  require_defined(x, "x");
  require(low <= high, "low is ", low, " but high is ", high);
  if (!is_floating_point(x.dtype())) {
    // A bound beyond the dtype's range, such as infinity, is no bound.
    if (low > 0) require_representable(low, x.dtype());
    if (high < 0) require_representable(high, x.dtype());
    const Tensor wide = to(x, DType::i64);
    const Tensor raised = low < -0x1p63 ? wide : evaluate(Formula::maximum, {wide, low});
    return to(high >= 0x1p63 ? raised + 0 : evaluate(Formula::minimum, {raised, high}), x.dtype());
  }
  const Tensor out = evaluate(Formula::clamp, {x, low, high});
  return record("clamp", out, {x}, {x}, [low, high](const RuleContext& c) {
    return Gradients{fuse_over(c.grad, [&] { return where((c.saved[0] >= low) & (c.saved[0] <= high), c.grad, 0); })};
  });
}

}  // namespace lacuna
