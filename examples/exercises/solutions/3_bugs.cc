#include "examples/exercises/exercises.h"

namespace exercises::bugs {
namespace {

/// [batch, tokens, width] to [batch, 2, tokens, width / 2].
Tensor split_heads(const Tensor& x) { return transpose(reshape(x, {x.size(0), x.size(1), 2, -1}), 1, 2); }

Tensor join_heads(const Tensor& x) {
  return reshape(transpose(x, 1, 2), {x.size(0), x.size(2), -1});  // Without the transpose, it dealt heads to tokens.
}

Tensor my_softplus(const Tensor& x) {
  return record("my_softplus", log1p(exp(detach(x))), {x}, {x},
                [](const RuleContext& c) { return std::vector{c.grad / (1 + exp(-c.saved[0]))}; });
}

Tensor my_swish(const Tensor& x) {
  return record("my_swish", detach(x) * sigmoid(detach(x)), {x}, {x}, [](const RuleContext& c) {
    const Tensor s = sigmoid(c.saved[0]);
    return std::vector{c.grad * (s + c.saved[0] * s * (1 - s))};  // The second term lacked its factor x.
  });
}

}  // namespace

Classifier::Classifier() {
  add_module("hidden", hidden);
  add_module("head", head);  // It was not registered, so no optimizer saw it.
  nn::init::kaiming_normal_(hidden.weight);
  nn::init::constant_(hidden.bias, 0);  // At -10, no unit's input was ever positive.
}

Tensor Classifier::operator()(const Tensor& x) const { return head(relu(hidden(x))); }

void train_step(const nn::Linear& model, nn::Optimizer& optimizer, const Tensor& x, const Tensor& target) {
  const Tensor loss = mse_loss(model(x), target);
  optimizer.zero_grad();  // It came after backward(), and threw the gradients away.
  backward(loss);
  optimizer.step();
}

Tensor refine(const nn::ModuleList<nn::Linear>& layers, Tensor x) {
  for (const nn::Linear& layer : layers) x = x + 0.1 * sigmoid(layer(x));  // The correction replaced x.
  return x;
}

Tensor self_attend(const nn::Linear& qkv, const Tensor& x) {
  const std::vector<Tensor> parts = split(qkv(x), x.size(2), -1);
  const Tensor q = split_heads(parts[0]);
  const Tensor k = split_heads(parts[1]);  // A detach() kept the keys from learning.
  const Tensor v = split_heads(parts[2]);
  return join_heads(attention(q, k, v, patterns::causal(x.size(1))));
}

Tensor normalise_and_shift(const Tensor& x) {
  const Tensor centred = x - mean(x, 2, {.keepdim = true});  // Dimension 0 mixed the samples.
  const Tensor normal = centred * rsqrt(mean(centred * centred, 2, {.keepdim = true}));
  return normal + pad(normal, {0, 0, 1, -1});  // It shifted the other way.
}

Tensor gate(const Tensor& x, const Tensor& weight) {
  const Tensor h = matmul(x, weight);
  return my_softplus(h) * my_swish(h);
}

}  // namespace exercises::bugs
