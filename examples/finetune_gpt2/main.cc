// Fine-tunes a pretrained GPT-2 on a text, with full or sparse attention, and writes a folder that transformers loads.

#include "examples/common/fine_tuning.h"
#include "examples/finetune_gpt2/folder.h"

namespace gpt2 {
namespace {

using examples::TuningFlags;
using examples::users_path;

void run(const TuningFlags& flags) {
  const Device device = Device::parse(flags.device);
  const std::filesystem::path original = users_path(flags.model);
  const Config config = read_config(original);
  const examples::TuningJob job(flags, config.positions, config.vocabulary);

  const nn::SkipInit all_will_be_loaded;
  Model model(config, pattern_for(flags, job.context));
  load_weights(model, original);
  model.to(device);
  manual_seed(flags.seed);
  std::cout << model.parameter_count() << " parameters, " << flags.pattern << " attention on " << device << '\n';

  const double loss = flags.data ? fine_tune(model, job, flags) : 0;
  if (flags.out) export_folder(model, original, job.out);
  if (flags.logits) save_safetensors(users_path(*flags.logits), examples::logits_of(model, job.prompt));
  std::cout << "--- sample ---\n"
            << job.tokenizer.decode(examples::sample(model, job.prompt, flags.sample, flags.temperature))
            << "\n--------------\n";
  if (flags.data) std::cout << "val_loss=" << loss << '\n';
}

void declare(CLI::App& app, TuningFlags& flags) {
  app.description(
      "Fine-tunes a pretrained GPT-2 on a text, prints a sample, and ends with the loss on the text's end, which it "
      "never trains on. The weights may be in one file or in shards. Attention's dropout is the model's resid_pdrop.");
  add_tuning_flags(app, flags);
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) { return examples::run_main(argc, argv, "finetune_gpt2", gpt2::declare, gpt2::run); }
