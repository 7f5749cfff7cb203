#pragma once

#include <initializer_list>
#include <optional>

#include "lacuna/engine/modes.h"
#include "lacuna/engine/record.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/formulas.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

// What elementwise ops share.

namespace lacuna::detail {

using Gradients = std::vector<Tensor>;

/// Checks that the operands agree in dtype and device, broadcasts them, and applies the formula. Nothing is recorded.
/// The first operand of Formula::where is a condition, whose dtype is its own.
Tensor evaluate(Formula formula, std::initializer_list<Operand> operands, std::optional<DType> result = {});
/// Likewise into `target`, which the operands must broadcast to and may overlap only element for element.
void evaluate_into(const Tensor& target, Formula formula, std::initializer_list<Operand> operands);

/// Undoes broadcasting: sums a gradient down to the shape of its input.
Tensor sum_to(const Tensor& gradient, const Shape& shape);

/// The sizes or strides of those dimensions, in that order.
inline Shape in_order(const Shape& shape, const Dims& order) {
  Shape picked;
  for (const int64_t dim : order) picked.push_back(shape[static_cast<int>(dim)]);
  return picked;
}

/// permute(), which the tape does not see.
inline Tensor permuted(const Tensor& x, const Dims& order) {
  return view(x, in_order(x.shape(), order), in_order(x.strides(), order));
}

/// x if it will be needed, so that an op saves no more than it must.
inline Tensor only_if(bool needed, const Tensor& x) { return needed ? x : Tensor(); }

enum class Keep { input, output };

/// A whole op on one tensor. `rule(gradient, kept)` gives the gradient of x, and is given float32 for 16 bits.
/// `backward`, if there is one, is the same in one kernel, for a gradient that is not itself recorded. Both formulas
/// take the `numbers` as their last inputs.
template <class Rule, class... Numbers>
Tensor unary_op(std::string_view name, const TensorArg& x, Formula formula, Keep keep, Rule rule,
                std::optional<Formula> backward = {}, Numbers... numbers) {
  const OpScope scope(name, x);
  const Tensor out = evaluate(formula, {x, numbers...});
  return record(name, out, {x}, {keep == Keep::output ? out : x}, [=](const RuleContext& c) {
    if (backward && !is_grad_enabled()) return Gradients{evaluate(*backward, {c.grad, c.saved[0], numbers...})};
    const Tensor gradient = widened(c.grad), kept = widened(c.saved[0]);
    return Gradients{to(rule(gradient, kept), c.grad.dtype())};
  });
}

}  // namespace lacuna::detail
