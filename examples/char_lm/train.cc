#include "examples/char_lm/train.h"

#include <atomic>
#include <cmath>
#include <csignal>
#include <stdexcept>
#include <string>
#include <utility>

#include "examples/common/progress.h"

namespace char_lm {
namespace {

using std::int64_t;

constexpr int64_t kReportEvery = 10;
constexpr int64_t kValidateEvery = 250;
constexpr int64_t kMostTokensPerValidation = 1 << 17;

std::atomic<bool> interrupted{false};

/// The first Ctrl-C lets the step finish. A second one ends the process.
void on_interrupt(int signal) {
  interrupted = true;
  static_cast<void>(std::signal(signal, SIG_DFL));
}

void handle_interrupts_with(void (*handler)(int)) {
  for (const int signal : {SIGINT, SIGTERM}) static_cast<void>(std::signal(signal, handler));
}

TensorMap snapshot(const Gpt& model) {
  TensorMap weights = model.parameters();
  for (auto& [name, weight] : weights) weight = clone(detach(weight));
  return weights;
}

}  // namespace

Trainer::Trainer(Crew& crew, Gpt& model, const Tensor& text, const Tensor& held_out, const Recipe& recipe,
                 const Metadata& settings)
    : crew_(crew),
      model_(model),
      text_(text),
      held_out_(held_out),
      recipe_(recipe),
      optimizer_(examples::decay_groups(model), {.beta2 = 0.99}),
      state_{.schedule = nn::CosineSchedule{.peak = recipe.learning_rate,
                                            .warmup_steps = std::min<int64_t>(100, recipe.steps / 10),
                                            .total_steps = recipe.steps,
                                            .floor = recipe.learning_rate / 10},
             .metadata = settings} {
  crew.take_on(model);
  best_ = snapshot(model);
}

/// Batches start at random places, so the generator's state is also the position in the data.
Tensor Trainer::learn_from_a_batch() {
  optimizer_.zero_grad();
  Tensor loss = crew_.find_gradients(model_, text_, recipe_.batch);
  nn::clip_grad_norm_(model_.parameters(), 1);
  optimizer_.step();
  return loss;
}

void Trainer::train(int64_t last_step, const std::optional<std::filesystem::path>& path) {
  CapturedStep captured(model_.device(), [this] { return learn_from_a_batch(); });
  const bool can_capture = crew_.can_capture(model_.device());
  examples::ProgressBar bar(state_.step, recipe_.steps, recipe_.batch * model_.context());
  handle_interrupts_with(on_interrupt);
  while (state_.step < last_step && !crew_.for_any(interrupted)) {
    optimizer_.set_learning_rate(std::get<nn::CosineSchedule>(state_.schedule)(state_.step));
    recent_losses_.push_back(can_capture ? captured() : detach(learn_from_a_batch()));
    const int64_t step = ++state_.step;

    // Reading a loss waits for the GPU, so it is done only now and then.
    if (step % kReportEvery != 0 && step != recipe_.steps) continue;
    CurvePoint point{step, mean(stack(std::exchange(recent_losses_, {}))).item<double>(), {}};
    if (crew_.for_any(!std::isfinite(point.loss)))
      throw std::runtime_error("training has diverged: the loss at step " + std::to_string(step) + " is not finite");
    bar.reached(step);
    if (step % kValidateEvery == 0 || step == recipe_.steps) point.validation_loss = validate();
    curve_.push_back(point);
    if (path && point.validation_loss) save(*path);
    bar.draw(point.loss, point.validation_loss);
  }
  handle_interrupts_with(SIG_DFL);
}

double Trainer::validate() {
  const double loss = crew_.evaluate(model_, slice(held_out_, 0, 0, kMostTokensPerValidation));
  const auto is_worse = [&](const CurvePoint& point) { return point.validation_loss.value_or(INFINITY) > loss; };
  if (std::ranges::all_of(curve_, is_worse)) best_ = snapshot(model_);
  return loss;
}

void Trainer::save(const std::filesystem::path& path) const {
  TrainingState state = state_;
  std::vector<double> points;
  for (const CurvePoint& point : curve_)
    points.insert(points.end(), {static_cast<double>(point.step), point.loss, point.validation_loss.value_or(NAN)});
  state.tensors["curve"] = tensor(points, {curve_.size(), 3});
  state.tensors["recent_losses"] = recent_losses_.empty() ? empty({0}) : stack(recent_losses_);
  for (const auto& [name, weight] : best_) state.tensors["best." + name] = weight;
  crew_.save(path, model_, optimizer_, state);
}

void Trainer::resume(const std::filesystem::path& path) {
  state_ = crew_.load(path, model_, optimizer_);
  const TensorMap saved = std::exchange(state_.tensors, {});
  const std::vector<double> points = saved.at("curve").to_vector<double>();
  for (std::size_t at = 0; at + 2 < points.size(); at += 3) {
    curve_.push_back({std::llround(points[at]), points[at + 1],
                      std::isnan(points[at + 2]) ? std::nullopt : std::optional(points[at + 2])});
  }
  for (const float loss : saved.at("recent_losses").to_vector<float>())
    recent_losses_.push_back(tensor(loss, model_.device()));
  for (auto& [name, weight] : best_) weight = saved.at("best." + name);
}

}  // namespace char_lm
