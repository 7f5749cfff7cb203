#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "examples/char_lm/crew.h"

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

/// One run of training, which a checkpoint lets another process continue bit for bit.
class Trainer {
 public:
  /// `text` and `held_out` are tensors of tokens. `settings` go into each checkpoint.
  Trainer(Crew& crew, Gpt& model, const Tensor& text, const Tensor& held_out, const Recipe& recipe,
          const Metadata& settings);

  /// Trains up to a step, or until Ctrl-C. If there is a path, each validation saves a checkpoint there.
  void train(std::int64_t last_step, const std::optional<std::filesystem::path>& path);
  void save(const std::filesystem::path& path) const;
  void resume(const std::filesystem::path& path);

  std::int64_t step() const { return state_.step; }
  const std::vector<CurvePoint>& curve() const { return curve_; }
  /// Those that did best on the held-out text.
  const TensorMap& best_weights() const { return best_; }

 private:
  Tensor learn_from_a_batch();
  double validate();

  Crew& crew_;
  Gpt& model_;
  const Tensor text_, held_out_;
  const Recipe recipe_;
  nn::AdamW optimizer_;
  TrainingState state_;
  std::vector<CurvePoint> curve_;
  std::vector<Tensor> recent_losses_;
  TensorMap best_;
};

}  // namespace char_lm
