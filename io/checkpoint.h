#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <variant>

#include "lacuna/io/safetensors.h"
#include "lacuna/nn/module.h"
#include "lacuna/nn/optimizers.h"
#include "lacuna/nn/schedules.h"
#include "lacuna/sparse/pattern.h"
#include "lacuna/tensor/random.h"

namespace lacuna {

/// What a run needs to go on, beside its model, its optimizer and the default generator.
struct TrainingState {
  std::int64_t step = 0;
  std::int64_t data_position = 0;
  std::variant<std::monostate, nn::WarmupSchedule, nn::CosineSchedule> schedule = {};
  std::map<std::string, Generator> generators = {};
  std::map<std::string, Pattern> patterns = {};
  TensorMap tensors = {};  ///< They load onto the CPU.
  Metadata metadata = {};
};

struct CheckpointOptions {
  /// Leaves out the frozen parameters, as after fine-tuning a small part of a large model. Give it for loading too.
  bool learnable_only = false;
  /// Loads into an optimizer whose betas, weight decay or other settings you have changed on purpose. It keeps its own.
  bool allow_other_settings = false;
};

/// Writes one safetensors file, which every later release opens. It also holds the default generator's state.
/// If saving fails or the process is killed, a file already at `path` stays whole. NaN or an infinity in the
/// learnable parameters, the running statistics or the optimizer's state is such a failure, and so is NaN in the rest.
void save_checkpoint(const std::filesystem::path& path, const nn::Module& model, const nn::Optimizer& optimizer,
                     const TrainingState& state = {}, CheckpointOptions options = {});

/// Restores the parameters and buffers, the optimizer's state and learning rate, and the default generator. The model
/// and the optimizer must be built as they were, on any device. If anything does not fit, nothing is changed.
TrainingState load_checkpoint(const std::filesystem::path& path, nn::Module& model, nn::Optimizer& optimizer,
                              CheckpointOptions options = {});

/// Restores the model alone.
TrainingState load_checkpoint(const std::filesystem::path& path, nn::Module& model, CheckpointOptions options = {});

/// Restores nothing: for settings that are needed to build the model.
TrainingState load_checkpoint(const std::filesystem::path& path);

}  // namespace lacuna
