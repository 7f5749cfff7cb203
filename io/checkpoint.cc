#include "lacuna/io/checkpoint.h"

#include "lacuna/io/detail/document.h"
#include "lacuna/io/detail/files.h"
#include "lacuna/nn/detail/state_checks.h"
#include "lacuna/tensor/create.h"

namespace lacuna {

using namespace detail;

namespace {

constexpr const char* kKind = "checkpoint";

void put_schedule(TensorMap& tensors, const TrainingState& state) {
  if (const auto* warmup = std::get_if<nn::WarmupSchedule>(&state.schedule)) {
    put_below(tensors, "schedule.warmup.",
              {{"rates", tensor({warmup->peak})}, {"steps", tensor({warmup->warmup_steps})}});
  } else if (const auto* cosine = std::get_if<nn::CosineSchedule>(&state.schedule)) {
    put_below(tensors, "schedule.cosine.",
              {{"rates", tensor({cosine->peak, cosine->floor})},
               {"steps", tensor({cosine->warmup_steps, cosine->total_steps})}});
  }
}

void read_schedule(const Document& document, TrainingState& state) {
  const bool is_cosine = document.tensors.contains("schedule.cosine.rates");
  if (!is_cosine && !document.tensors.contains("schedule.warmup.rates")) return;
  const std::string prefix = is_cosine ? "schedule.cosine." : "schedule.warmup.";
  const std::vector<double> rates = document.list(prefix + "rates", DType::f64, is_cosine ? 2 : 1).to_vector<double>();
  const std::vector<int64_t> steps = document.numbers(prefix + "steps", is_cosine ? 2 : 1);
  if (is_cosine) {
    state.schedule = nn::CosineSchedule{rates[0], steps[0], steps[1], rates[1]};
  } else {
    state.schedule = nn::WarmupSchedule{rates[0], steps[0]};
  }
}

TensorMap saved_part(const nn::Module& model, CheckpointOptions options) {
  TensorMap tensors = model.state_dict();
  for (const auto& [name, parameter] : model.parameters()) {
    if (options.learnable_only && !parameter.requires_grad()) tensors.erase(name);
  }
  return tensors;
}

TrainingState load(const std::filesystem::path& path, nn::Module* model, nn::Optimizer* optimizer,
                   CheckpointOptions options) {
  const OpScope scope("load_checkpoint");
  const Document document = Document::load(path, kKind);
  return blaming(path, [&] {
    TrainingState state{.step = document.numbers("step", 1)[0],
                        .data_position = document.numbers("data_position", 1)[0],
                        .metadata = below(document.metadata, "user.")};
    read_schedule(document, state);
    document.read_named(state);
    const Generator generator = document.generator("default_generator");
    const TensorMap weights = below(document.tensors, "model.");
    if (model != nullptr) ModuleChecks::require_loadable(*model, saved_part(*model, options), weights);
    if (optimizer != nullptr) {
      TensorMap saved = below(document.tensors, "optimizer.");
      if (options.allow_other_settings)
        std::erase_if(saved, [](const auto& named) { return named.first.starts_with(kSettings); });
      optimizer->load(saved);
      default_generator() = generator;
    }
    if (model != nullptr) model->load(weights, {.strict = false});
    return state;
  });
}

}  // namespace

void save_checkpoint(const std::filesystem::path& path, const nn::Module& model, const nn::Optimizer& optimizer,
                     const TrainingState& state, CheckpointOptions options) {
  const OpScope scope("save_checkpoint");
  const TensorMap weights = saved_part(model, options), moments = optimizer.state();
  blaming(path, [&] {
    ModuleChecks::require_savable(model, weights);
    for (const auto& [name, x] : moments) require_not_diverged("the optimizer's " + name, x);
  });
  Document document{{{"step", tensor({state.step})}, {"data_position", tensor({state.data_position})}}};
  document.put_generator("default_generator", default_generator());
  put_below(document.tensors, "model.", weights);
  put_below(document.tensors, "optimizer.", moments);
  put_below(document.metadata, "user.", state.metadata);
  put_schedule(document.tensors, state);
  document.put_named(state);
  document.save(path, kKind);
}

TrainingState load_checkpoint(const std::filesystem::path& path, nn::Module& model, nn::Optimizer& optimizer,
                              CheckpointOptions options) {
  return load(path, &model, &optimizer, options);
}
TrainingState load_checkpoint(const std::filesystem::path& path, nn::Module& model, CheckpointOptions options) {
  return load(path, &model, nullptr, options);
}
TrainingState load_checkpoint(const std::filesystem::path& path) { return load(path, nullptr, nullptr, {}); }

}  // namespace lacuna
