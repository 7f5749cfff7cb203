#include "lacuna/ops/select.h"

#include <cmath>

#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/fusing.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

Tensor choose(const TensorArg& condition, Operand yes, Operand no) {
  const OpScope scope("where", condition);
  const auto tensor_of = [](Operand operand) { return operand.tensor == nullptr ? Tensor() : *operand.tensor; };
  const Tensor a = tensor_of(yes), b = tensor_of(no);
  require_same_device(condition, "the condition", a.defined() ? a : b, "an input");
  require(condition.dtype() == DType::boolean, "the condition must be boolean, not ", condition.dtype());
  for (const double number : {yes.number, no.number}) require_representable(number, (a.defined() ? a : b).dtype());
  const Tensor out = evaluate(Formula::where, {condition, yes, no});
  const auto asked_for = allow_anomalies(!std::isfinite(yes.number) || !std::isfinite(no.number));
  const Shape a_shape = a.defined() ? a.shape() : Shape(), b_shape = b.defined() ? b.shape() : Shape();
  return record("where", out, {a, b}, {condition}, [a_shape, b_shape](const RuleContext& c) {
    return Gradients{c.needs(0) ? sum_to(where(c.saved[0], c.grad, 0), a_shape) : Tensor(),
                     c.needs(1) ? sum_to(where(c.saved[0], 0, c.grad), b_shape) : Tensor()};
  });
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

Tensor where(const TensorArg& condition, const Tensor& yes, const Tensor& no) { return choose(condition, yes, no); }
Tensor where(const TensorArg& condition, const Tensor& yes, double no) { return choose(condition, yes, no); }
Tensor where(const TensorArg& condition, double yes, const Tensor& no) { return choose(condition, yes, no); }

Tensor masked_fill(const TensorArg& x, const Tensor& mask, double value) {
  const OpScope scope("masked_fill", x);
  require_same_device(x, "x", mask, "the mask");
  require_broadcasts_to(mask.shape(), "the mask", x.shape());
  return where(mask, value, x);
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
    const Tensor wide = packed(x, DType::i64);
    const Tensor raised = low < -0x1p63 ? wide : evaluate(Formula::maximum, {wide, low});
    return cloned(high >= 0x1p63 ? raised : evaluate(Formula::minimum, {raised, high}), x.options());
  }
  const Tensor out = evaluate(Formula::clamp, {x, low, high});
  return record("clamp", out, {x}, {x}, [low, high](const RuleContext& c) {
    return Gradients{fuse_over(c.grad, [&] { return where((c.saved[0] >= low) & (c.saved[0] <= high), c.grad, 0); })};
  });
}

}  // namespace lacuna
