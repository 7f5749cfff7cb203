#pragma once

#include <lacuna/lacuna.h>

#include <algorithm>
#include <cmath>
#include <vector>

// What the language models share. A model maps tokens [batch, length], and optional caches for its layers(), to scores
// [batch, length, vocabulary]. It reads up to context() tokens.

namespace examples {

/// Small weights, and smaller still where a branch adds to the residual stream.
inline void initialise_as_gpt2(const lacuna::nn::Module& model,
                               const lacuna::nn::ModuleList<lacuna::nn::TransformerBlock>& blocks) {
  const lacuna::NoGrad no_grad;
  for (const auto& [name, weight] : model.parameters()) {
    if (weight.dim() == 2) copy_(weight, randn_like(weight) * 0.02);
  }
  for (const lacuna::nn::TransformerBlock& block : blocks) {
    block.self_attn.out_proj.weight /= std::sqrt(2 * blocks.size());
    block.mlp.fc2.weight /= std::sqrt(2 * blocks.size());
  }
}

/// Weight decay is for matrices: biases and the norms' gains are left alone.
inline std::vector<lacuna::nn::ParameterGroup> decay_groups(const lacuna::nn::Module& model) {
  lacuna::nn::ParameterGroup matrices{.weight_decay = 0.1}, others{.weight_decay = 0};
  for (const auto& [name, parameter] : model.parameters())
    (parameter.dim() == 2 ? matrices : others).parameters[name] = parameter;
  return {matrices, others};
}

/// The loss on stretches of the text at random places. The target at each position is the token after it.
template <class Model>
lacuna::Tensor batch_loss(const Model& model, const lacuna::Tensor& text, std::int64_t batch) {
  using namespace lacuna;
  const std::int64_t length = model.context();
  const Tensor starts = randint(0, text.numel() - length, {batch, 1}, text.options());
  const Tensor stretches =
      reshape(index_select(text, 0, flatten(starts + arange(length + 1, text.options()))), {batch, length + 1});
  return cross_entropy(model(slice(stretches, 1, 0, length)), slice(stretches, 1, 1, length + 1));
}

/// The mean loss, in nats, of predicting each token after the first from those before it in its stretch of context.
template <class Model>
double evaluate(Model& model, const lacuna::Tensor& text, std::int64_t batch) {
  using namespace lacuna;
  const NoGrad no_grad;
  model.eval();
  TokenBatches batches(TokenList(text), {model.context()}, {.batch_size = batch, .shuffle = false, .epochs = 1});
  Tensor total = zeros({}, {DType::f64, text.device()});
  while (!batches.done()) {
    const TokenBatch next = batches.next();
    const Tensor scores = model(to(next.tokens, text.device()));
    total += to(cross_entropy(scores, to(next.targets, text.device()), {.reduction = Reduction::sum}), DType::f64);
  }
  model.train();
  return total.item<double>() / static_cast<double>(text.numel() - 1);
}

/// Continues the tokens by `count` more.
template <class Model>
std::vector<std::int64_t> sample(Model& model, std::vector<std::int64_t> tokens, std::int64_t count,
                                 double temperature = 0.8) {
  using namespace lacuna;
  const NoGrad no_grad;
  model.eval();
  std::vector<nn::KVCache> caches(model.layers());
  for (std::int64_t unseen = std::ssize(tokens); count > 0; --count, unseen = 1) {
    // The model knows only so many positions. When they run out, it starts again from the latest half.
    if (caches.front().size() + unseen > model.context()) {
      for (nn::KVCache& cache : caches) cache.clear();
      unseen = (model.context() + 1) / 2;
    }
    const Tensor fresh = tensor(std::vector(tokens.end() - unseen, tokens.end()), {1, unseen}, model.device());
    const Tensor scores = select(model(fresh, &caches), 1, -1);
    tokens.push_back(nn::sample_tokens(scores, {temperature}).item<std::int64_t>());
  }
  return tokens;
}

/// The part of a pattern for the tokens from `begin` to `end`. A pattern keeps its kernels' plans, so training reuses
/// it.
inline lacuna::Pattern rows_for(const lacuna::Pattern& whole, std::int64_t begin, std::int64_t end) {
  return end - begin == whole.shape()[0] ? whole : slice(slice(whole, 0, begin, end), 1, 0, end);
}

/// Runs the blocks on x, the embedded tokens from position `begin` on.
inline lacuna::Tensor run_blocks(const lacuna::nn::ModuleList<lacuna::nn::TransformerBlock>& blocks, lacuna::Tensor x,
                                 const lacuna::Pattern& whole, std::int64_t begin,
                                 std::vector<lacuna::nn::KVCache>* caches) {
  const lacuna::Pattern pattern = rows_for(whole, begin, begin + x.size(1));
  for (std::size_t layer = 0; layer < blocks.size(); ++layer)
    x = blocks[layer](x, pattern, caches == nullptr ? nullptr : &(*caches)[layer]);
  return x;
}

}  // namespace examples
