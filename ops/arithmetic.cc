#include "lacuna/ops/arithmetic.h"

#include <functional>

#include "lacuna/ops/detail/number_annotation.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna {

using namespace detail;

namespace {

/// A float32 result that is as large as the 16-bit operand is an activation, which should not lose its bits unasked.
bool is_parameter_for(const Tensor& wide, const Tensor& narrow) {
  return is_float32_beside(wide, narrow) &&
         (wide.is_leaf() || wide.dim() < narrow.dim() || wide.numel() < narrow.numel());
}

/// It works in float32, and rounds the result.
Tensor in_mixed_precision(Formula formula, const Tensor& a, const Tensor& b) {
  const Tensor& narrow = a.dtype() == DType::f32 ? b : a;
  return fuse_over(narrow, [&] {
    const Tensor x = widened(a), y = widened(b);
    return to(formula == Formula::add        ? x + y
              : formula == Formula::subtract ? x - y
              : formula == Formula::multiply ? x * y
                                             : x / y,
              narrow.dtype());
  });
}

/// A whole op on two tensors that broadcast. Each `rule(context, dtype)` gives one input's gradient in the shape of the
/// output, rounded no further than to that dtype: the terms of a sum stay in float32.
template <class RuleA, class RuleB>
Tensor binary_op(std::string_view name, Formula formula, const TensorArg& a, const Tensor& b, TensorList saved,
                 RuleA for_a, RuleB for_b) {
  const OpScope scope(name, a);
  if (b.defined() && impl(a).options.dtype != impl(b).options.dtype &&
      (is_parameter_for(a, b) || is_parameter_for(b, a)))
    return in_mixed_precision(formula, a, b);
  Tensor out = evaluate(formula, {a, b});
  // Without the shapes, the rule fits inside std::function and needs no allocation.
  if (impl(a).shape == impl(b).shape) {
    return record(name, std::move(out), {a, b}, saved, [for_a, for_b](const RuleContext& c) {
      const DType dtype = impl(c.grad).options.dtype;
      return Gradients{c.needs(0) ? for_a(c, dtype) : Tensor(), c.needs(1) ? for_b(c, dtype) : Tensor()};
    });
  }
  return record(name, std::move(out), {a, b}, saved,
                [for_a, for_b, a_shape = a.shape(), b_shape = b.shape()](const RuleContext& c) {
                  const auto summed = [&, dtype = c.grad.dtype()](const auto& rule, const Shape& shape) {
                    return to(sum_to(rule(c, shape == c.grad.shape() ? dtype : compute_dtype(dtype)), shape), dtype);
                  };
                  return Gradients{c.needs(0) ? summed(for_a, a_shape) : Tensor(),
                                   c.needs(1) ? summed(for_b, b_shape) : Tensor()};
                });
}

constexpr auto kPassedOn = [](const RuleContext& c, auto... /*dtype*/) { return c.grad; };
constexpr auto kNegated = [](const RuleContext& c, auto... /*dtype*/) { return -c.grad; };

/// op(g, x), which is also the formula, in their dtype or in their compute dtype.
template <class Op>
Tensor term(Op op, Formula formula, const Tensor& g, const Tensor& x, DType dtype) {
  if (dtype == impl(g).options.dtype) return op(g, x);
  return is_grad_enabled() ? op(widened(g), widened(x)) : evaluate(formula, {g, x}, dtype);
}

/// -g a / b^2
Tensor divisor_gradient(const Tensor& g, Operand a, const Tensor& b, DType dtype) {
  if (!is_grad_enabled()) return evaluate(Formula::divide_backward, {g, a, b}, dtype);
  const Tensor wide = widened(b);
  return to(-widened(g) * (a.tensor == nullptr ? a.number / wide : widened(*a.tensor) / wide) / wide, dtype);
}

/// A whole op on x and a number. `rule(context)` gives the gradient of x.
template <class Rule>
Tensor number_op(std::string_view name, Formula formula, const TensorArg& x, double number, Rule rule,
                 bool number_comes_first = false, TensorList saved = {}) {
  const OpScope scope(name, x);
  Tensor out = number_comes_first ? evaluate(formula, {number, x}) : evaluate(formula, {x, number});
  out = record(name, std::move(out), {x}, saved, [rule](const RuleContext& c) { return Gradients{rule(c)}; });
  return with_number(std::move(out), number, number_comes_first);
}

Tensor divide_whole(std::string_view name, Formula formula, const TensorArg& a, Operand b) {
  const OpScope scope(name, a);
  require_defined(a, "a");
  require(!is_floating_point(a.dtype()) && a.dtype() != DType::boolean, "a must hold whole numbers, but is ", a.dtype(),
          "; for floats use floor(a / b)");
  if (b.tensor != nullptr) require_alike(a, "a", *b.tensor, "b");
  require(b.tensor == nullptr ? b.number != 0 : all(*b.tensor).item<bool>(),
          b.tensor == nullptr ? "b is 0" : "b holds a 0");
  return evaluate(formula, {a, b});
}

}  // namespace

Tensor operator+(const TensorArg& a, const Tensor& b) {
  return binary_op("add", Formula::add, a, b, {}, kPassedOn, kPassedOn);
}

Tensor operator-(const TensorArg& a, const Tensor& b) {
  return binary_op("sub", Formula::subtract, a, b, {}, kPassedOn, kNegated);
}

Tensor operator*(const TensorArg& a, const Tensor& b) {
  return binary_op(
      "mul", Formula::multiply, a, b, {only_if(b.requires_grad(), a), only_if(a.requires_grad(), b)},
      [](auto& c, DType dtype) { return term(std::multiplies(), Formula::multiply, c.grad, c.saved[1], dtype); },
      [](auto& c, DType dtype) { return term(std::multiplies(), Formula::multiply, c.grad, c.saved[0], dtype); });
}

Tensor operator/(const TensorArg& a, const Tensor& b) {
  return binary_op(
      "div", Formula::divide, a, b, {only_if(b.requires_grad(), a), b},
      [](auto& c, DType dtype) { return term(std::divides(), Formula::divide, c.grad, c.saved[1], dtype); },
      [](auto& c, DType dtype) { return divisor_gradient(c.grad, c.saved[0], c.saved[1], dtype); });
}

Tensor operator+(const TensorArg& a, double b) { return number_op("add", Formula::add, a, b, kPassedOn); }
Tensor operator-(const TensorArg& a, double b) { return number_op("sub", Formula::subtract, a, b, kPassedOn); }

Tensor operator*(const TensorArg& a, double b) {
  return number_op("mul", Formula::multiply, a, b, [b](auto& c) { return c.grad * b; });
}

Tensor operator/(const TensorArg& a, double b) {
  return number_op("div", Formula::divide, a, b, [b](auto& c) { return c.grad / b; });
}

Tensor operator+(double a, const TensorArg& b) { return b + a; }
Tensor operator-(double a, const TensorArg& b) { return number_op("sub", Formula::subtract, b, a, kNegated, true); }
Tensor operator*(double a, const TensorArg& b) { return b * a; }

Tensor operator/(double a, const TensorArg& b) {
  const auto rule = [a](auto& c) { return divisor_gradient(c.grad, a, c.saved[0], c.grad.dtype()); };
  return number_op("div", Formula::divide, b, a, rule, true, {b});
}

Tensor operator-(const TensorArg& x) {
  const OpScope scope("neg", x);
  return record("neg", evaluate(Formula::negate, {x}), {x}, {}, [](auto& c) { return Gradients{-c.grad}; });
}

Tensor floor_divide(const TensorArg& a, const Tensor& b) {
  return divide_whole("floor_divide", Formula::floor_divide, a, b);
}
Tensor floor_divide(const TensorArg& a, double b) { return divide_whole("floor_divide", Formula::floor_divide, a, b); }
Tensor remainder(const TensorArg& a, const Tensor& b) { return divide_whole("remainder", Formula::remainder, a, b); }
Tensor remainder(const TensorArg& a, double b) { return divide_whole("remainder", Formula::remainder, a, b); }

}  // namespace lacuna
