#include "lacuna/ops/arithmetic.h"

#include <functional>

#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/number_annotation.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna {

using namespace detail;

namespace {

/// Records an op on two tensors that broadcast. Each `rule(context, dtype)` gives one input's gradient in the shape of
/// the output, rounded no further than to that dtype: the terms of a sum stay in float32.
template <class RuleA, class RuleB>
Tensor record_binary(std::string_view name, Tensor out, const Tensor& a, const Tensor& b, TensorList saved, RuleA for_a,
                     RuleB for_b) {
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

/// Records an op on one tensor and a number.
template <class Rule>
Tensor record_with_number(std::string_view name, Tensor out, const Tensor& x, Rule rule) {
  return record(name, std::move(out), {x}, {}, [rule](const RuleContext& c) { return Gradients{rule(c)}; });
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
  const OpScope scope("add", a);
  return record_binary("add", evaluate(Formula::add, {a, b}), a, b, {}, kPassedOn, kPassedOn);
}

Tensor operator-(const TensorArg& a, const Tensor& b) {
  const OpScope scope("sub", a);
  return record_binary("sub", evaluate(Formula::subtract, {a, b}), a, b, {}, kPassedOn, kNegated);
}

Tensor operator*(const TensorArg& a, const Tensor& b) {
  const OpScope scope("mul", a);
  return record_binary(
      "mul", evaluate(Formula::multiply, {a, b}), a, b, {only_if(b.requires_grad(), a), only_if(a.requires_grad(), b)},
      [](auto& c, DType dtype) { return term(std::multiplies(), Formula::multiply, c.grad, c.saved[1], dtype); },
      [](auto& c, DType dtype) { return term(std::multiplies(), Formula::multiply, c.grad, c.saved[0], dtype); });
}

Tensor operator/(const TensorArg& a, const Tensor& b) {
  const OpScope scope("div", a);
  return record_binary(
      "div", evaluate(Formula::divide, {a, b}), a, b, {only_if(b.requires_grad(), a), b},
      [](auto& c, DType dtype) { return term(std::divides(), Formula::divide, c.grad, c.saved[1], dtype); },
      [](auto& c, DType dtype) { return divisor_gradient(c.grad, c.saved[0], c.saved[1], dtype); });
}

Tensor operator+(const TensorArg& a, double b) {
  const OpScope scope("add", a);
  return with_number(record_with_number("add", evaluate(Formula::add, {a, b}), a, kPassedOn), b);
}

Tensor operator-(const TensorArg& a, double b) {
  const OpScope scope("sub", a);
  return with_number(record_with_number("sub", evaluate(Formula::subtract, {a, b}), a, kPassedOn), b);
}

Tensor operator*(const TensorArg& a, double b) {
  const OpScope scope("mul", a);
  return with_number(record_with_number("mul", evaluate(Formula::multiply, {a, b}), a,
                                        [b](const RuleContext& c) { return c.grad * b; }),
                     b);
}

Tensor operator/(const TensorArg& a, double b) {
  const OpScope scope("div", a);
  return with_number(
      record_with_number("div", evaluate(Formula::divide, {a, b}), a, [b](const RuleContext& c) { return c.grad / b; }),
      b);
}

Tensor operator+(double a, const TensorArg& b) { return b + a; }
Tensor operator*(double a, const TensorArg& b) { return b * a; }

Tensor operator-(double a, const TensorArg& b) {
  const OpScope scope("sub", b);
  return with_number(record_with_number("sub", evaluate(Formula::subtract, {a, b}), b, kNegated), a, true);
}

Tensor operator/(double a, const TensorArg& b) {
  const OpScope scope("div", b);
  Tensor out = record("div", evaluate(Formula::divide, {a, b}), {b}, {b}, [a](const RuleContext& c) {
    return Gradients{divisor_gradient(c.grad, a, c.saved[0], c.grad.dtype())};
  });
  return with_number(std::move(out), a, true);
}

Tensor operator-(const TensorArg& x) {
  const OpScope scope("neg", x);
  return record_with_number("neg", evaluate(Formula::negate, {x}), x, kNegated);
}

Tensor floor_divide(const TensorArg& a, const Tensor& b) {
  return divide_whole("floor_divide", Formula::floor_divide, a, b);
}
Tensor floor_divide(const TensorArg& a, double b) { return divide_whole("floor_divide", Formula::floor_divide, a, b); }
Tensor remainder(const TensorArg& a, const Tensor& b) { return divide_whole("remainder", Formula::remainder, a, b); }
Tensor remainder(const TensorArg& a, double b) { return divide_whole("remainder", Formula::remainder, a, b); }

}  // namespace lacuna
