#pragma once

#include <optional>
#include <vector>

#include "examples/char_lm/gpt.h"

namespace char_lm {

struct Recipe {
  std::int64_t steps;
  std::int64_t batch;
  double learning_rate;
};

struct CurvePoint {
  std::int64_t step;
  double loss;  // The mean since the point before.
  std::optional<double> validation_loss;
};

/// Trains on `text`, a tensor of tokens, and leaves the model with the weights that did best on `held_out`.
std::vector<CurvePoint> train(Gpt& model, const Tensor& text, const Tensor& held_out, const Recipe& recipe);

/// The mean loss, in nats, of predicting each token after the first from those before it in its stretch of context.
double evaluate(Gpt& model, const Tensor& text);

/// Continues the tokens by `count` more.
std::vector<std::int64_t> sample(Gpt& model, std::vector<std::int64_t> tokens, std::int64_t count);

}  // namespace char_lm
