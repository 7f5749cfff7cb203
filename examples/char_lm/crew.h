#pragma once

#include <filesystem>
#include <string>

#include "examples/char_lm/gpt.h"

namespace char_lm {

/// The processes that do the training. This is a crew of one, and distributed_lm overrides it to share the work out.
class Crew {
 public:
  Crew() = default;
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  virtual ~Crew() = default;

  virtual Device device(const std::string& name) const { return Device::parse(name); }
  /// Whether this is the process that writes the files.
  virtual bool leads() const { return true; }
  /// Whether that holds for any process.
  virtual bool for_any(bool holds) const { return holds; }
  virtual bool can_capture(Device /*device*/) const { return true; }

  /// Comes before the first batch.
  virtual void take_on(Gpt& /*model*/) {}
  /// Adds the gradients of a random batch to the model's, and returns its loss.
  virtual Tensor find_gradients(const Gpt& model, const Tensor& text, std::int64_t batch) {
    Tensor loss = examples::batch_loss(model, text, batch);
    backward(loss);
    return loss;
  }
  virtual double evaluate(Gpt& model, const Tensor& text) const {
    constexpr std::int64_t kBatch = 32;
    return examples::evaluate(model, text, kBatch);
  }
  /// Comes after the last batch.
  virtual void report() const {}

  virtual void save(const std::filesystem::path& path, const Gpt& model, const nn::Optimizer& optimizer,
                    const TrainingState& state) const {
    save_checkpoint(path, model, optimizer, state);
  }
  virtual TrainingState load(const std::filesystem::path& path, Gpt& model, nn::Optimizer& optimizer) const {
    return load_checkpoint(path, model, optimizer);
  }
};

}  // namespace char_lm
