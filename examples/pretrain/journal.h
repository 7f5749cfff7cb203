#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <sstream>

#include "examples/common/files.h"
#include "examples/common/progress.h"
#include "examples/pretrain/corpus.h"
#include "examples/pretrain/model.h"

namespace pretrain {

inline constexpr const char *kCheckpointFile = "checkpoint.safetensors", *kModelFile = "model.safetensors",
                            *kPictureFile = "loss.svg", *kTableFile = "loss.csv";

/// One column of a run's curve, whose rows are (step, seconds of training, training loss, held-out loss).
inline std::vector<double> column_of(const TrainingState& run, int64_t column) {
  return select(run.tensors.at("curve"), 1, column).to_vector<double>();
}

/// The losses against time, beside those of other runs.
inline void write_curve(const std::filesystem::path& folder, const TrainingState& run,
                        const std::vector<plots::Series>& others) {
  const std::vector<double> steps = column_of(run, 0), seconds = column_of(run, 1), training = column_of(run, 2),
                            held_out = column_of(run, 3);
  const std::string& recipe = run.metadata.at("recipe");
  plots::Chart chart{.curves = {{recipe + ", held out", held_out, seconds}, {recipe + ", training", training, seconds}},
                     .title = "After " + std::to_string(run.step) + " steps",
                     .x_label = "Seconds of training",
                     .y_label = "Bits per byte"};
  chart.curves.insert(chart.curves.end(), others.begin(), others.end());
  save_svg(folder / kPictureFile, chart);
  std::ostringstream table;
  table << "step,seconds,training,held_out\n";
  for (std::size_t i = 0; i < steps.size(); ++i)
    table << std::llround(steps[i]) << ',' << seconds[i] << ',' << training[i] << ',' << held_out[i] << '\n';
  save_text(folder / kTableFile, table.str());
}

/// Follows a run: it shows the progress, adds points to the curve, and says when to save.
class Journal {
 public:
  Journal(TrainingState& run, int64_t steps, int64_t tokens_per_step, const Corpus& corpus)
      : run_(run), corpus_(corpus), steps_(steps), bar_(run.step, steps, tokens_per_step) {
    run.tensors.try_emplace("curve", empty({0, 4}, DType::f64));
    if (run.step > 0) seconds_ = column_of(run, 1).back();
  }

  /// Returns whether it has added a point, for which it calls `held_out_loss`.
  bool note(const Tensor& loss, const std::function<double()>& held_out_loss) {
    losses_.push_back(loss);
    const bool is_point = run_.step % std::clamp<int64_t>(steps_ / 20, 10, 250) == 0 || run_.step == steps_;
    if (!is_point && run_.step % 10 != 0) return false;  // Reading a loss waits for the GPU.
    const double training = corpus_.training.bits_per_byte(mean(stack(losses_)).item<double>());
    examples::require(std::isfinite(training),
                      "training has diverged by step " + std::to_string(run_.step) + ": try a lower --learning-rate");
    seconds_ += bar_.reached(run_.step);
    std::optional<double> held_out;
    if (is_point) {
      held_out = corpus_.held_out.bits_per_byte(held_out_loss());
      const Tensor point = tensor(std::vector{static_cast<double>(run_.step), seconds_, training, *held_out}, {1, 4});
      run_.tensors["curve"] = cat({run_.tensors["curve"], point});
      losses_.clear();
    }
    bar_.draw(training, held_out);
    return is_point;
  }

  /// Call it at each point. It passes over those at which saving would come to more than a tenth of the time.
  void maybe(const std::function<void()>& save) {
    if (const auto start = Clock::now(); start >= next_save_ || run_.step == steps_) {
      save();
      next_save_ = start + 10 * (Clock::now() - start);
    }
    bar_.restart();
  }

 private:
  using Clock = std::chrono::steady_clock;

  TrainingState& run_;
  const Corpus& corpus_;
  int64_t steps_;
  examples::ProgressBar bar_;
  std::vector<Tensor> losses_;  // Since the last point.
  double seconds_ = 0;
  Clock::time_point next_save_;
};

}  // namespace pretrain
