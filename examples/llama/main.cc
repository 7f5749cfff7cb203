// Continues a prompt with a pretrained Llama, which it can first fine-tune with LoRA. Read model.h first.

#include <chrono>

#include "examples/common/fine_tuning.h"
#include "examples/common/model_folder.h"
#include "examples/llama/model.h"

namespace llama {
namespace {

using examples::users_path;
using std::int64_t;

struct Flags : examples::TuningFlags {
  Flags() { learning_rate = 1e-3; }

  std::string dtype = "f32";
  int64_t rank = 8;
};

/// The tokens that follow the prompt, up to the model's context or one of the stops. On a GPU, each is one CUDA graph.
std::vector<int64_t> sample(Model& model, const std::vector<int64_t>& prompt, double temperature,
                            const std::vector<int64_t>& stops) {
  const NoGrad no_grad;
  model.eval();
  std::vector<nn::KVCache> caches;
  caches.reserve(model.layers());
  while (caches.size() < model.layers()) caches.emplace_back(model.context(), model.device());
  CapturedStep next(model.device(), [&](const Tensor& fresh) {
    return nn::sample_tokens(select(model(fresh, &caches), 1, -1), {temperature});
  });
  std::vector<int64_t> tokens;
  for (Tensor fresh = tensor(prompt); std::ssize(prompt) + std::ssize(tokens) < model.context();) {
    fresh = next(reshape(fresh, {1, -1}));
    tokens.push_back(fresh.item<int64_t>());
    if (std::ranges::count(stops, tokens.back()) > 0) break;
  }
  return tokens;
}

void continue_prompt(Model& model, const Config& config, const examples::TuningJob& job, const Flags& flags) {
  model.pattern = pattern_for(flags, std::ssize(job.prompt) + flags.sample);
  const auto start = std::chrono::steady_clock::now();
  std::vector<int64_t> tokens = sample(model, job.prompt, flags.temperature, config.stops);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  std::cerr << tokens.size() << " tokens in " << taken.count() << " s\n";
  if (flags.logits) {
    TensorMap found = examples::logits_of(model, job.prompt);
    found["sample"] = tensor(tokens);
    save_safetensors(users_path(*flags.logits), found);
  }
  if (!tokens.empty() && std::ranges::count(config.stops, tokens.back()) > 0) tokens.pop_back();
  std::cout << flags.prompt << job.tokenizer.decode(tokens) << '\n';
}

void run(const Flags& flags) {
  const Device device = Device::parse(flags.device);
  const std::filesystem::path original = users_path(flags.model);
  Config config = read_config(original);
  config.frequencies = to(config.frequencies, device);
  const examples::TuningJob job(flags, config.positions, config.vocabulary);
  examples::require(std::ssize(job.prompt) + flags.sample <= config.positions,
                    "the prompt's " + std::to_string(job.prompt.size()) +
                        " tokens and --sample are above the model's " + std::to_string(config.positions) +
                        " positions");

  const nn::SkipInit all_will_be_loaded;
  Model model(config, pattern_for(flags, job.context));
  if (flags.dtype == "bf16") model.to(DType::bf16);
  model.load(for_blocks(config, read_weights(config, original)));
  model.to(device);
  manual_seed(flags.seed);
  std::cerr << model.parameter_count() << " parameters in " << flags.dtype << ", " << flags.pattern << " attention on "
            << device << '\n';

  if (flags.data) model.adapt(flags.rank);
  const double loss = flags.data ? fine_tune(model, job, flags) : 0;
  if (flags.out) examples::write_folder(with_corrections(read_weights(config, original), model), original, job.out);
  continue_prompt(model, config, job, flags);
  if (flags.data) std::cout << "val_loss=" << loss << '\n';
}

void declare(CLI::App& app, Flags& flags) {
  app.description(
      "Continues a prompt with a pretrained Llama. Given a text, it first fine-tunes on that with LoRA, and ends with "
      "the loss on the text's end, which it never trains on. The corrections are added to the weights as the folder "
      "stores them, so --dtype bf16 rounds nothing that is written. Biases are refused, and so is any scaling of the "
      "rotary positions but Llama 3's.");
  add_tuning_flags(app, flags);
  app.add_option("--rank", flags.rank, "Of LoRA's corrections")->check(CLI::Range(1, 4096));
  app.add_option("--dtype", flags.dtype, "bf16 takes half the memory")->check(CLI::IsMember({"f32", "bf16"}));
}

}  // namespace
}  // namespace llama

int main(int argc, char** argv) { return examples::run_main(argc, argv, "llama", llama::declare, llama::run); }
