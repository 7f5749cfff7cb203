#pragma once

#include "examples/pretrain/model.h"

namespace pretrain {

/// The token before each document.
constexpr int kSeparator = 1;

struct Recipe {
  int64_t batch, steps;
  double learning_rate;
};

/// The mean loss in nats a token, over the whole text or over its first `most` batches in a fixed, shuffled order.
double evaluate(const auto& model, const TokenList& text, int64_t batch, std::optional<int64_t> most = {}) {
  const NoGrad no_grad;
  const Device device = model.head.weight.device();
  TokenBatches batches(text, {model.sizes.context, kSeparator}, {batch, most.has_value(), 0, 1});
  Tensor total = zeros({}, {DType::f64, device});
  int64_t count = 0;
  for (int64_t taken = 0; !batches.done() && taken != most; ++taken) {
    const auto [tokens, targets, begins] = batches.next();
    const Tensor x = model(to(tokens, device), to(begins, device));
    total +=
        to(linear_cross_entropy(x, model.head.weight, to(targets, device), {.reduction = Reduction::sum}), DType::f64);
    count += sum(targets >= 0).template item<int64_t>();
  }
  return total.item<double>() / static_cast<double>(count);
}

/// Goes on from `state` to the last step. `after_step` is given each loss, which it need not wait for.
void train(const auto& model, nn::Optimizer& optimizer, const TokenList& text, const Recipe& recipe, std::uint64_t seed,
           TrainingState& state, const std::function<void(const Tensor&)>& after_step) {
  TokenBatches batches(text, {model.sizes.context, kSeparator}, {.batch_size = recipe.batch, .seed = seed});
  batches.seek(state.data_position);
  const nn::CosineSchedule schedule{recipe.learning_rate, recipe.steps / 20, recipe.steps};
  CapturedStep learn(model.head.weight.device(),
                     [&](const Tensor& tokens, const Tensor& targets, const Tensor& begins) {
                       optimizer.zero_grad();
                       Tensor loss = linear_cross_entropy(model(tokens, begins), model.head.weight, targets);
                       backward(loss);
                       optimizer.clipped_step(1);
                       return loss;
                     });
  while (state.step < recipe.steps) {
    optimizer.set_learning_rate(schedule(state.step++));
    const auto [tokens, targets, begins] = batches.next();
    state.data_position = batches.position();
    after_step(learn(tokens, targets, begins));
  }
}

/// Continues the tokens by `count` more, or to the end of their document.
std::vector<int> sample(const auto& model, std::vector<int> tokens, int count) {
  const NoGrad no_grad;
  for (; count > 0; --count) {
    const int64_t seen = std::min(std::ssize(tokens), model.sizes.context);
    const Tensor last = tensor(std::vector(tokens.end() - seen, tokens.end()), {1, seen}, model.head.weight.device());
    const Tensor logits = model.head(select(model(last, zeros_like(last)), 1, -1));
    const int next = nn::sample_tokens(logits, {.temperature = 0.8, .top_p = 0.95}).item<int>();
    if (next == kSeparator) break;
    tokens.push_back(next);
  }
  return tokens;
}

}  // namespace pretrain
