#include "examples/char_lm/train.h"

#include <algorithm>
#include <limits>

#include "examples/char_lm/progress.h"

namespace char_lm {
namespace {

using std::int64_t;

constexpr int64_t kReportEvery = 10;
constexpr int64_t kValidateEvery = 250;
constexpr int64_t kMostTokensPerValidation = 1 << 17;

/// Weight decay is for matrices: the norms' gains are left alone.
std::vector<nn::ParameterGroup> decay_groups(const Gpt& model) {
  nn::ParameterGroup matrices{.weight_decay = 0.1}, gains{.weight_decay = 0};
  for (const auto& [name, parameter] : model.parameters())
    (parameter.dim() == 2 ? matrices : gains).parameters[name] = parameter;
  return {matrices, gains};
}

/// The loss on stretches of the text at random places. The target at each position is the token after it.
Tensor batch_loss(const Gpt& model, const Tensor& text, int64_t batch) {
  const int64_t length = model.context();
  const Tensor starts = randint(0, text.numel() - length, {batch, 1}, text.options());
  const Tensor stretches =
      reshape(index_select(text, 0, flatten(starts + arange(length + 1, text.options()))), {batch, length + 1});
  return cross_entropy(model(slice(stretches, 1, 0, length)), slice(stretches, 1, 1, length + 1));
}

TensorMap snapshot(const Gpt& model) {
  TensorMap weights = model.parameters();
  for (auto& [name, weight] : weights) weight = clone(detach(weight));
  return weights;
}

}  // namespace

std::vector<CurvePoint> train(Gpt& model, const Tensor& text, const Tensor& held_out, const Recipe& recipe) {
  const TensorMap parameters = model.parameters();
  nn::AdamW optimizer(decay_groups(model), {.beta2 = 0.99});
  const nn::CosineSchedule schedule{.peak = recipe.learning_rate,
                                    .warmup_steps = std::min<int64_t>(100, recipe.steps / 10),
                                    .total_steps = recipe.steps,
                                    .floor = recipe.learning_rate / 10};
  ProgressBar bar(recipe.steps, recipe.batch * model.context());
  std::vector<CurvePoint> curve;
  std::vector<Tensor> recent_losses;
  TensorMap best = snapshot(model);
  double best_loss = std::numeric_limits<double>::infinity();

  for (int64_t step = 1; step <= recipe.steps; ++step) {
    model.train();
    const Tensor loss = batch_loss(model, text, recipe.batch);
    optimizer.zero_grad();
    backward(loss);
    nn::clip_grad_norm_(parameters, 1);
    optimizer.set_learning_rate(schedule(step - 1));
    optimizer.step();

    // Reading a loss waits for the GPU, so it is done only now and then.
    recent_losses.push_back(detach(loss));
    if (step % kReportEvery != 0 && step != recipe.steps) continue;
    CurvePoint point{step, mean(stack(std::exchange(recent_losses, {}))).item<double>(), {}};
    bar.reached(step);
    if (step % kValidateEvery == 0 || step == recipe.steps) {
      const double validation_loss = evaluate(model, slice(held_out, 0, 0, kMostTokensPerValidation));
      if (validation_loss < best_loss) {
        best_loss = validation_loss;
        best = snapshot(model);
      }
      point.validation_loss = validation_loss;
    }
    bar.draw(point.loss, point.validation_loss);
    curve.push_back(point);
  }
  model.load(best);
  return curve;
}

double evaluate(Gpt& model, const Tensor& text) {
  constexpr int64_t kStretchesAtOnce = 32;
  const NoGrad no_grad;
  model.eval();
  const int64_t predicted = text.numel() - 1;
  Tensor total = zeros({}, {DType::f64, text.device()});
  for (int64_t begin = 0; begin < predicted;) {
    const int64_t length = std::min(model.context(), predicted - begin);
    const int64_t end = begin + length * std::min(kStretchesAtOnce, (predicted - begin) / length);
    const Tensor inputs = reshape(slice(text, 0, begin, end), {-1, length});
    const Tensor targets = reshape(slice(text, 0, begin + 1, end + 1), {-1, length});
    total += to(cross_entropy(model(inputs), targets, {.reduction = Reduction::sum}), DType::f64);
    begin = end;
  }
  return total.item<double>() / static_cast<double>(predicted);
}

std::vector<int64_t> sample(Gpt& model, std::vector<int64_t> tokens, int64_t count) {
  constexpr double kTemperature = 0.8;
  const NoGrad no_grad;
  model.eval();
  std::vector<nn::KVCache> caches(model.layers());
  for (int64_t unseen = std::ssize(tokens); count > 0; --count, unseen = 1) {
    // The model knows only so many positions. When they run out, it starts again from the latest half.
    if (caches.front().size() + unseen > model.context()) {
      for (nn::KVCache& cache : caches) cache.clear();
      unseen = model.context() / 2;
    }
    const Tensor fresh = tensor(std::vector(tokens.end() - unseen, tokens.end()), {1, unseen}, model.device());
    const Tensor scores = select(model(fresh, &caches), 1, -1) / kTemperature;
    // The largest of the scores plus Gumbel noise is a draw from their softmax.
    tokens.push_back(argmax(scores - log(-log(rand_like(scores)))).item<int64_t>());
  }
  return tokens;
}

}  // namespace char_lm
