#include "lacuna/ops/arithmetic.h"

#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna {

using namespace detail;

namespace {

/// Records an op on two tensors that broadcast. Each rule gives one input's gradient in the shape of the output.
template <class RuleA, class RuleB>
Tensor record_binary(std::string_view name, Tensor out, const Tensor& a, const Tensor& b, TensorList saved, RuleA for_a,
                     RuleB for_b) {
  if (impl(a).shape ==
      impl(b).shape) {  // Without the shapes, the rule fits inside std::function and needs no allocation.
    return record(name, std::move(out), {a, b}, saved, [for_a, for_b](const RuleContext& c) {
      return Gradients{c.needs(0) ? for_a(c) : Tensor(), c.needs(1) ? for_b(c) : Tensor()};
    });
  }
  return record(name, std::move(out), {a, b}, saved,
                [for_a, for_b, a_shape = a.shape(), b_shape = b.shape()](const RuleContext& c) {
                  return Gradients{c.needs(0) ? sum_to(for_a(c), a_shape) : Tensor(),
                                   c.needs(1) ? sum_to(for_b(c), b_shape) : Tensor()};
                });
}

constexpr auto kPassedOn = [](const RuleContext& c) { return c.grad; };
constexpr auto kNegated = [](const RuleContext& c) { return -c.grad; };

/// Records an op on one tensor and a number.
template <class Rule>
Tensor record_with_number(std::string_view name, Tensor out, const Tensor& x, Rule rule) {
  return record(name, std::move(out), {x}, {}, [rule](const RuleContext& c) { return Gradients{rule(c)}; });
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
      [](const RuleContext& c) { return c.grad * c.saved[1]; },
      [](const RuleContext& c) { return c.grad * c.saved[0]; });
}

Tensor operator/(const TensorArg& a, const Tensor& b) {
  const OpScope scope("div", a);
  return record_binary(
      "div", evaluate(Formula::divide, {a, b}), a, b, {only_if(b.requires_grad(), a), b},
      [](const RuleContext& c) { return c.grad / c.saved[1]; },
      [](const RuleContext& c) { return -c.grad * (c.saved[0] / c.saved[1] / c.saved[1]); });
}

Tensor operator+(const TensorArg& a, double b) {
  const OpScope scope("add", a);
  return record_with_number("add", evaluate(Formula::add, {a, b}), a, kPassedOn);
}

Tensor operator-(const TensorArg& a, double b) {
  const OpScope scope("sub", a);
  return record_with_number("sub", evaluate(Formula::subtract, {a, b}), a, kPassedOn);
}

Tensor operator*(const TensorArg& a, double b) {
  const OpScope scope("mul", a);
  return record_with_number("mul", evaluate(Formula::multiply, {a, b}), a,
                            [b](const RuleContext& c) { return c.grad * b; });
}

Tensor operator/(const TensorArg& a, double b) {
  const OpScope scope("div", a);
  return record_with_number("div", evaluate(Formula::divide, {a, b}), a,
                            [b](const RuleContext& c) { return c.grad / b; });
}

Tensor operator+(double a, const TensorArg& b) { return b + a; }
Tensor operator*(double a, const TensorArg& b) { return b * a; }

Tensor operator-(double a, const TensorArg& b) {
  const OpScope scope("sub", b);
  return record_with_number("sub", evaluate(Formula::subtract, {a, b}), b, kNegated);
}

Tensor operator/(double a, const TensorArg& b) {
  const OpScope scope("div", b);
  return record("div", evaluate(Formula::divide, {a, b}), {b}, {b},
                [a](const RuleContext& c) { return Gradients{c.grad * (-a / c.saved[0] / c.saved[0])}; });
}

Tensor operator-(const TensorArg& x) {
  return unary_op("neg", x, Formula::negate, Keep::nothing, [](const Tensor& g, const Tensor& /*kept*/) { return -g; });
}

}  // namespace lacuna
