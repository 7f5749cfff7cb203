#include "lacuna/io/checkpoint.h"

#include "lacuna/io/detail/document.h"
#include "lacuna/io/detail/files.h"
#include "lacuna/nn/detail/state_checks.h"
#include "lacuna/tensor/create.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

constexpr const char* kKind = "checkpoint";

Tensor stored(const Generator& generator) {
  return tensor({static_cast<int64_t>(generator.seed()), static_cast<int64_t>(generator.draws())});
}

Generator generator_at(const Document& document, const std::string& name) {
  const std::vector<int64_t> numbers = document.list(name, DType::i64, 2).to_vector<int64_t>();
  return Generator(numbers[0], numbers[1]);
}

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
  const std::vector<int64_t> steps =
      document.list(prefix + "steps", DType::i64, is_cosine ? 2 : 1).to_vector<int64_t>();
  if (is_cosine) {
    state.schedule = nn::CosineSchedule{rates[0], steps[0], steps[1], rates[1]};
  } else {
    state.schedule = nn::WarmupSchedule{rates[0], steps[0]};
  }
}

TrainingState state_in(const Document& document) {
  TrainingState state{.step = document.list("step", DType::i64, 1).item<int64_t>(),
                      .data_position = document.list("data_position", DType::i64, 1).item<int64_t>(),
                      .tensors = below(document.tensors, "tensors."),
                      .metadata = below(document.metadata, "user.")};
  read_schedule(document, state);
  for (const auto& [name, numbers] : below(document.tensors, "generators."))
    state.generators[name] = generator_at(document, "generators." + name);
  for (const auto& [name, part] : below(document.tensors, "patterns.")) {
    if (!name.ends_with(".shape")) continue;
    const std::string own = name.substr(0, name.rfind('.'));
    state.patterns.emplace(own, document.pattern("patterns." + own + "."));
  }
  return state;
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
    TrainingState state = state_in(document);
    const Generator generator = generator_at(document, "default_generator");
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
  Document document{{{"step", tensor({state.step})},
                     {"data_position", tensor({state.data_position})},
                     {"default_generator", stored(default_generator())}}};
  put_below(document.tensors, "model.", weights);
  put_below(document.tensors, "optimizer.", moments);
  put_below(document.tensors, "tensors.", state.tensors);
  put_below(document.metadata, "user.", state.metadata);
  put_schedule(document.tensors, state);
  for (const auto& [name, generator] : state.generators) document.tensors["generators." + name] = stored(generator);
  for (const auto& [name, pattern] : state.patterns) document.put_pattern("patterns." + name + ".", pattern);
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
