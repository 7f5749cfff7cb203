#include "lacuna/ops/where.h"

#include <cmath>

#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/detail/vocabulary.h"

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

}  // namespace lacuna
