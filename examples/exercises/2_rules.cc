// Exercise 2, after lesson 5: write six gradient rules by hand.
//
// Each op's result is there already. List what its rule needs in the empty braces, and return one gradient for each
// input, with that input's shape. c.grad is the upstream gradient, and c.saved holds what you listed. A rule may
// capture a shape or a number, but never a Tensor.

#include "examples/exercises/exercises.h"

namespace exercises::rules {

using Gradients = std::vector<Tensor>;

// Its slope can be written in y alone.
Tensor logistic(const Tensor& x) {
  const Tensor y = 1 / (1 + exp(-detach(x)));
  return record("logistic", y, {x}, {}, [](const RuleContext& c) -> Gradients { to_do("the rule", c); });
}

// Every row uses the same gains; see lesson 3.
Tensor scale_columns(const Tensor& x, const Tensor& gains) {
  const Tensor y = detach(x) * detach(gains);
  return record("scale_columns", y, {x, gains}, {}, [](const RuleContext& c) -> Gradients { to_do("the rule", c); });
}

// The shapes leave only one way to multiply c.grad by each factor's transpose.
Tensor product(const Tensor& a, const Tensor& b) {
  const Tensor y = matmul(detach(a), detach(b));
  return record("product", y, {a, b}, {}, [](const RuleContext& c) -> Gradients { to_do("the rule", c); });
}

// An id may come twice. index_add() will help.
Tensor look_up(const Tensor& table, const Tensor& ids) {
  const Tensor rows = index_select(detach(table), 0, ids);
  return record("look_up", rows, {table}, {}, [](const RuleContext& c) -> Gradients { to_do("the rule", c); });
}

// The rule must stay finite for logits in the thousands.
Tensor surprise(const Tensor& logits, const Tensor& targets) {
  const Tensor is_right = to(one_hot(targets, logits.size(1)), logits.dtype());
  const Tensor loss = -mean(sum(log_softmax(detach(logits)) * is_right, 1));
  return record("surprise", loss, {logits}, {}, [](const RuleContext& c) -> Gradients { to_do("the rule", c); });
}

// Each element also moves its row's divisor. One more test asks for the second derivative.
Tensor unit_rows(const Tensor& x) {
  const Tensor y = detach(x) * rsqrt(mean(pow(detach(x), 2), 1, {.keepdim = true}));
  return record("unit_rows", y, {x}, {}, [](const RuleContext& c) -> Gradients { to_do("the rule", c); });
}

}  // namespace exercises::rules
