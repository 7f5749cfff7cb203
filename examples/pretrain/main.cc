// Pre-trains a modern language model on text files.
// Read model.h for the model and train.h for the loop. This file handles the command line and the run's folder.

#include <charconv>
#include <iomanip>

#include "examples/common/command_line.h"
#include "examples/common/settings.h"
#include "examples/pretrain/baseline.h"
#include "examples/pretrain/journal.h"
#include "examples/pretrain/train.h"

namespace pretrain {
namespace {

namespace fs = std::filesystem;
using examples::require;
using examples::users_path;

struct Flags {
  std::string data, out = "pretrained", device = "best", prompt;
  std::optional<std::string> preset, recipe;
  std::optional<int64_t> steps, batch;
  std::optional<double> learning_rate;
  std::optional<std::uint64_t> seed;
  std::vector<std::string> against;
  bool resume = false;
};

struct Preset {
  Sizes sizes;
  Recipe recipe;
  double gpt2_rate;
};

const Preset& preset_named(const std::string& name) {
  static constexpr Preset kSmall{
      {.vocabulary = 1024, .layers = 4, .width = 128, .heads = 4, .context = 256, .window = 64},
      {.batch = 12, .steps = 600, .learning_rate = 0.02},
      4e-3};
  static constexpr Preset kH100{
      {.vocabulary = 8192, .layers = 8, .width = 512, .heads = 8, .context = 1024, .window = 256},
      {.batch = 32, .steps = 1500, .learning_rate = 0.02},
      1e-3};
  return name == "h100" ? kH100 : kSmall;
}

/// Its shortest spelling that reads back as the same number.
std::string spelled(auto number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
}

TrainingState saved_run(const fs::path& folder) {
  TrainingState run = load_checkpoint(folder / kCheckpointFile);
  require(run.metadata.contains("recipe"), (folder / kCheckpointFile).string() + " is not a checkpoint of pretrain");
  return run;
}

/// What decides a run, by the names of the flags. One that resumes keeps those of its checkpoint.
Metadata settings_of(const Flags& flags, const std::vector<std::string>& documents, const fs::path& out, bool resumes) {
  std::string fingerprints;
  for (const std::string& document : documents) fingerprints += examples::fingerprint(document) + ' ';
  Metadata given{{"data", examples::fingerprint(fingerprints)}};
  if (flags.preset) given["preset"] = *flags.preset;
  if (flags.recipe) given["recipe"] = *flags.recipe;
  if (flags.steps) given["steps"] = spelled(*flags.steps);
  if (flags.batch) given["batch"] = spelled(*flags.batch);
  if (flags.learning_rate) given["learning-rate"] = spelled(*flags.learning_rate);
  if (flags.seed) given["seed"] = spelled(*flags.seed);
  if (resumes) return examples::same_settings(given, saved_run(out).metadata, out / kCheckpointFile);
  const Preset& preset = preset_named(flags.preset.value_or("small"));
  given.insert({{"preset", "small"},
                {"recipe", "modern"},
                {"steps", spelled(preset.recipe.steps)},
                {"batch", spelled(preset.recipe.batch)},
                {"learning-rate", spelled(flags.recipe == "gpt2" ? preset.gpt2_rate : preset.recipe.learning_rate)},
                {"seed", "0"}});
  return given;
}

/// A model is of no use without its tokenizer, so an earlier run's files move together.
void set_aside_run(const fs::path& out) {
  fs::path kept = out / "earlier.1";
  for (int number = 2; fs::exists(kept); ++number) kept.replace_extension(std::to_string(number));
  for (const char* name :
       {kCheckpointFile, kModelFile, kTokenizerFile, kTrainingFile, kHeldOutFile, kPictureFile, kTableFile}) {
    if (!fs::exists(out / name)) continue;
    if (fs::create_directory(kept)) std::cout << "Kept the earlier run in " << kept.string() << '\n';
    fs::rename(out / name, kept / name);
  }
}

struct Job {
  const Flags& flags;
  const Corpus& corpus;
  Device device;
  fs::path out;
  Metadata settings;
  bool resumes;
  std::vector<plots::Series> others;

  template <class Network>
  void run() const {
    Sizes sizes = preset_named(settings.at("preset")).sizes;
    sizes.vocabulary = corpus.tokenizer.GetPieceSize();
    const Recipe recipe{std::stoll(settings.at("batch")), std::stoll(settings.at("steps")),
                        std::stod(settings.at("learning-rate"))};
    const std::uint64_t seed = std::stoull(settings.at("seed"));
    manual_seed(seed);
    Network model(sizes);
    model.to(device);
    auto optimizer = model.optimizer(recipe.learning_rate);
    TrainingState state{.metadata = settings};
    if (resumes) state = load_checkpoint(out / kCheckpointFile, model, optimizer);

    const int64_t tokens = corpus.training.tokens.size(), tokens_per_step = recipe.batch * sizes.context;
    std::cout << "Training " << model.parameter_count() << " parameters on " << device << ", in " << std::fixed
              << std::setprecision(1)
              << static_cast<double>(recipe.steps) * static_cast<double>(tokens_per_step) / static_cast<double>(tokens)
              << " passes over " << tokens << " tokens of " << sizes.vocabulary << " kinds\n"
              << (resumes ? "Resuming after step " + spelled(state.step) + '\n' : "") << std::flush;
    Journal journal(state, recipe.steps, tokens_per_step, corpus);
    train(model, optimizer, corpus.training.tokens, recipe, seed, state, [&](const Tensor& loss) {
      constexpr int64_t kBatchesForAPoint = 4;
      if (!journal.note(loss, [&] { return evaluate(model, corpus.held_out.tokens, recipe.batch, kBatchesForAPoint); }))
        return;
      write_curve(out, state, others);
      journal.maybe([&] { save_checkpoint(out / kCheckpointFile, model, optimizer, state); });
    });

    const double loss = examples::unless_diverged(evaluate(model, corpus.held_out.tokens, recipe.batch));
    write_curve(out, state, others);
    save_safetensors(out / kModelFile, model.state_dict(), settings);
    const std::vector<int> prompt =
        flags.prompt.empty() ? std::vector{kSeparator} : corpus.tokenizer.EncodeAsIds(flags.prompt);
    std::cout << "The model, its tokenizer and the loss curve are in " << out.string() << "\n\n--- sample ---\n"
              << corpus.tokenizer.DecodeIds(sample(model, prompt, 200)) << "\n--------------\n"
              << "bits_per_byte=" << std::setprecision(4) << corpus.held_out.bits_per_byte(loss) << '\n';
  }
};

void run(const Flags& flags) {
  const Device device = Device::parse(flags.device);
  std::vector<std::string> documents = read_documents(users_path(flags.data), users_path(flags.out));
  std::vector<plots::Series> others;
  for (const std::string& folder : flags.against) {
    const TrainingState other = saved_run(users_path(folder));
    others.push_back({other.metadata.at("recipe") + ", held out", column_of(other, 3), column_of(other, 1)});
  }
  const fs::path out = examples::output_folder(flags.out);
  const bool resumes = flags.resume && fs::exists(out / kCheckpointFile);
  const Metadata settings = settings_of(flags, documents, out, resumes);
  if (!resumes) {
    if (flags.resume) std::cout << "There is no checkpoint in " << out.string() << " yet, so the run starts afresh\n";
    set_aside_run(out);
    std::cout << "Training a tokenizer on " << documents.size() << (documents.size() == 1 ? " file\n" : " files\n")
              << std::flush;
    write_corpus(documents, preset_named(settings.at("preset")).sizes.vocabulary, out);
  }
  const Corpus corpus(std::exchange(documents, {}), out);
  const Job job{flags, corpus, device, out, settings, resumes, others};
  settings.at("recipe") == "gpt2" ? job.run<Gpt2>() : job.run<Model>();
}

void declare(CLI::App& app, Flags& flags) {
  app.description(
      "Trains a tokenizer and a modern language model, prints a sample, and ends with the bits per byte on the last "
      "tenth of each file, which it never trains on.");
  const CLI::Range positive(1, INT32_MAX);
  app.add_option("--data", flags.data, "A text file, or a folder of them")->required()->type_name("PATH");
  app.add_option("--out", flags.out, "A folder for the model, its tokenizer, a checkpoint and the loss curve")
      ->capture_default_str()
      ->type_name("DIR");
  app.add_flag("--resume", flags.resume, "Goes on from the checkpoint in --out, with its settings");
  app.add_option("--preset", flags.preset, "small (the default) suits a CPU, and h100 a GPU and 20 MB of text or more")
      ->check(CLI::IsMember({"small", "h100"}));
  examples::add_common_flags(app, flags);
  app.add_option("--steps", flags.steps, "Training steps, in place of the preset's")->check(positive);
  app.add_option("--batch", flags.batch, "Windows of text in a step, likewise")->check(positive);
  app.add_option("--learning-rate", flags.learning_rate, "Its peak, likewise")->check(CLI::PositiveNumber);
  app.add_option("--prompt", flags.prompt, "How the sample begins");
  app.add_option("--recipe", flags.recipe, "modern (the default), or gpt2 for a baseline with AdamW")
      ->check(CLI::IsMember({"modern", "gpt2"}));
  app.add_option("--against", flags.against, "Another run's --out, whose curve is drawn too")->type_name("DIR");
}

}  // namespace
}  // namespace pretrain

int main(int argc, char** argv) {
  return examples::run_main<pretrain::Flags>(argc, argv, "pretrain", pretrain::declare, pretrain::run);
}
