#include "examples/exercises/exercises.h"

namespace exercises::rules {

using Gradients = std::vector<Tensor>;

Tensor logistic(const Tensor& x) {
  const Tensor y = 1 / (1 + exp(-detach(x)));
  return record("logistic", y, {x}, {y}, [](const RuleContext& c) -> Gradients {
    const Tensor& out = c.saved[0];
    return {c.grad * out * (1 - out)};
  });
}

Tensor scale_columns(const Tensor& x, const Tensor& gains) {
  return record("scale_columns", detach(x) * detach(gains), {x, gains}, {x, gains},
                [](const RuleContext& c) -> Gradients { return {c.grad * c.saved[1], sum(c.grad * c.saved[0], 0)}; });
}

Tensor product(const Tensor& a, const Tensor& b) {
  return record("product", matmul(detach(a), detach(b)), {a, b}, {a, b}, [](const RuleContext& c) -> Gradients {
    return {matmul(c.grad, transpose(c.saved[1], 0, 1)), matmul(transpose(c.saved[0], 0, 1), c.grad)};
  });
}

Tensor look_up(const Tensor& table, const Tensor& ids) {
  const Tensor rows = index_select(detach(table), 0, ids);
  return record("look_up", rows, {table}, {ids}, [shape = table.shape()](const RuleContext& c) -> Gradients {
    return {index_add(zeros(shape, c.grad.options()), 0, c.saved[0], c.grad)};
  });
}

Tensor surprise(const Tensor& logits, const Tensor& targets) {
  const Tensor is_right = to(one_hot(targets, logits.size(1)), logits.dtype());
  const Tensor loss = -mean(sum(log_softmax(detach(logits)) * is_right, 1));
  return record("surprise", loss, {logits}, {logits, is_right}, [](const RuleContext& c) -> Gradients {
    return {c.grad * (softmax(c.saved[0]) - c.saved[1]) / static_cast<double>(c.saved[0].size(0))};
  });
}

Tensor unit_rows(const Tensor& x) {
  const Tensor y = detach(x) * rsqrt(mean(pow(detach(x), 2), 1, {.keepdim = true}));
  return record("unit_rows", y, {x}, {x, y}, [](const RuleContext& c) -> Gradients {
    // The factor is found again from x, since a saved constant would hide its part in the second derivative.
    const Tensor factor = rsqrt(mean(pow(c.saved[0], 2), 1, {.keepdim = true}));
    const Tensor& out = c.saved[1];
    return {factor * (c.grad - out * mean(c.grad * out, 1, {.keepdim = true}))};
  });
}

}  // namespace exercises::rules
