#include "examples/char_lm/run.h"

#include <fstream>
#include <iomanip>
#include <iostream>

#include "examples/char_lm/text.h"
#include "examples/char_lm/train.h"
#include "examples/common/settings.h"
#include "examples/common/text_file.h"

namespace char_lm {
namespace {

namespace fs = std::filesystem;
using examples::users_path;
using std::int64_t;

struct Preset {
  GptShape shape;
  Recipe recipe;
};

constexpr Preset kSmall{{.layers = 4, .heads = 4, .width = 128, .context = 64, .window = 32, .dropout = 0},
                        {.steps = 2000, .batch = 12, .learning_rate = 3e-3}};
constexpr Preset kBase{{.layers = 6, .heads = 6, .width = 384, .context = 256, .window = 128, .dropout = 0.2},
                       {.steps = 3000, .batch = 64, .learning_rate = 1e-3}};

const Preset& preset_named(std::string_view name) { return name == "base" ? kBase : kSmall; }

/// What decides a run. One that resumes keeps those of its checkpoint.
Metadata settings_of(const Flags& flags, std::string_view text, const std::optional<fs::path>& resumed) {
  Metadata given{{"data", examples::fingerprint(text)}};
  if (flags.preset) given["preset"] = *flags.preset;
  if (flags.steps) given["steps"] = std::to_string(*flags.steps);
  if (flags.window) given["window"] = std::to_string(*flags.window);
  if (flags.batch) given["batch"] = std::to_string(*flags.batch);
  if (!resumed) {
    const Preset& preset = preset_named(flags.preset.value_or("small"));
    given.insert({{"preset", "small"},
                  {"steps", std::to_string(preset.recipe.steps)},
                  {"window", std::to_string(preset.shape.window)}});
    return given;
  }
  Metadata saved = load_checkpoint(*resumed).metadata;
  examples::require(saved.contains("preset"), resumed->string() + " is not a checkpoint of char_lm");
  if (flags.batch) saved.emplace("batch", std::to_string(preset_named(saved["preset"]).recipe.batch));
  return examples::same_settings(given, saved, *resumed);
}

void write_curve(const fs::path& path, const std::vector<CurvePoint>& curve) {
  std::ofstream file(path);
  file << "step,train_loss,val_loss\n";
  for (const CurvePoint& point : curve) {
    file << point.step << ',' << point.loss << ',';
    if (point.validation_loss) file << *point.validation_loss;
    file << '\n';
  }
  if (!file.flush()) throw std::runtime_error("cannot write " + path.string());
}

}  // namespace

void run(const Flags& flags, Crew& crew) {
  const Device device = crew.device(flags.device);
  const std::string name = flags.data.value_or("Lacuna's own text");
  const std::string text = flags.data ? examples::read_text(users_path(name)) : std::string(own_text());
  const fs::path checkpoint =
      flags.out ? users_path(*flags.out) / "checkpoint.safetensors" : users_path("char_lm_checkpoint.safetensors");
  std::optional<fs::path> resumed;
  if (flags.resume) resumed = flags.resume->empty() ? checkpoint : users_path(*flags.resume);
  if (resumed && fs::is_directory(*resumed)) *resumed /= "checkpoint.safetensors";
  const Metadata settings = settings_of(flags, text, resumed);
  Preset preset = preset_named(settings.at("preset"));
  preset.recipe.steps = std::stoll(settings.at("steps"));
  preset.shape.window = std::stoll(settings.at("window"));
  if (settings.contains("batch")) preset.recipe.batch = std::stoll(settings.at("batch"));

  const Vocabulary vocabulary(text, name);
  const std::vector<int64_t> tokens = vocabulary.encode(text, name);
  if (const int64_t least = 10 * (preset.shape.context + 1); std::ssize(tokens) < least) {
    throw std::runtime_error(name + " is too short: it has " + std::to_string(tokens.size()) + " characters, and the " +
                             settings.at("preset") + " preset needs " + std::to_string(least));
  }
  const std::vector<int64_t> prompt =
      flags.prompt.empty() ? std::vector{tokens.front()} : vocabulary.encode(flags.prompt, "the prompt");
  const fs::path folder = flags.out && crew.leads() ? examples::output_folder(*flags.out) : fs::path();

  manual_seed(flags.seed);
  const DType dtype = flags.dtype.empty() ? fastest_dtype(device) : flags.dtype == "bf16" ? DType::bf16 : DType::f32;
  Gpt model(vocabulary.size(), preset.shape, dtype);
  model.to(device);
  std::cout << name << ": " << tokens.size() << " characters, " << vocabulary.size() << " distinct\n"
            << settings.at("preset") << " model: " << model.parameter_count() << " parameters, window "
            << preset.shape.window << ", " << dtype << " on " << device << '\n'
            << std::flush;

  const int64_t held_out = std::ssize(tokens) / 10;
  const std::vector<Tensor> parts = split_with_sizes(tensor(tokens, device), {std::ssize(tokens) - held_out, held_out});
  Trainer trainer(crew, model, parts[0], parts[1], preset.recipe, settings);
  if (resumed) {
    trainer.resume(*resumed);
    std::cout << "Resuming after step " << trainer.step() << '\n';
  }
  const bool is_new_here = !resumed || !fs::exists(checkpoint) || !fs::equivalent(*resumed, checkpoint);
  if (flags.out && is_new_here && crew.leads()) {
    for (const fs::path& path : {checkpoint, folder / "model.safetensors", folder / "loss.csv"})
      examples::set_aside(path);
  }
  trainer.train(std::min(flags.pause_at.value_or(INT64_MAX), preset.recipe.steps),
                flags.out ? std::optional(checkpoint) : std::nullopt);
  crew.report();
  if (trainer.step() < preset.recipe.steps) {
    if (!flags.out && is_new_here && crew.leads()) examples::set_aside(checkpoint);
    trainer.save(checkpoint);
    std::cout << "\nSaved step " << trainer.step() << " in " << checkpoint.string() << "; add --resume to go on\n";
    return;
  }

  model.load(trainer.best_weights());
  if (flags.out && crew.leads()) {
    save_safetensors(
        folder / "model.safetensors", model.parameters(),
        {{"alphabet", vocabulary.alphabet()}, {"preset", settings.at("preset")}, {"window", settings.at("window")}});
    write_curve(folder / "loss.csv", trainer.curve());
    std::cout << "Wrote model.safetensors and loss.csv in " << folder.string() << '\n';
  }
  constexpr int64_t kSampleLength = 500;
  if (crew.leads()) {
    std::cout << "\n--- sample ---\n"
              << vocabulary.decode(examples::sample(model, prompt, kSampleLength)) << "\n--------------\n";
  }
  const double loss = crew.evaluate(model, parts[1]);
  std::cout << "val_loss=" << std::fixed << std::setprecision(4) << loss << '\n';
}

void declare(CLI::App& app, Flags& flags) {
  app.description(
      "Trains a character-level GPT with sliding-window attention, prints a sample, and ends with the loss on "
      "the last tenth of the text, which it never trains on.");
  const CLI::Range positive(1, INT32_MAX);
  app.add_option("--data", flags.data, "A UTF-8 text (default: Lacuna's own manual and sources)")->type_name("FILE");
  app.add_option("--preset", flags.preset, "small (the default) suits a CPU, and base a GPU")
      ->check(CLI::IsMember({"small", "base"}));
  app.add_option("--steps", flags.steps, "Training steps (default: 2000 for small, 3000 for base)")->check(positive);
  examples::add_common_flags(app, flags);
  app.add_option("--window", flags.window, "Tokens that each attends to (default: 32 for small, 128 for base)")
      ->check(positive);
  app.add_option("--dtype", flags.dtype, "That of the activations (default: bf16 where it is faster)")
      ->check(CLI::IsMember({"f32", "bf16"}));
  app.add_option("--prompt", flags.prompt, "How the sample begins (default: as the text does)");
  app.add_option("--out", flags.out, "A folder for checkpoints, the best weights and the loss curve")->type_name("DIR");
  app.add_option("--pause-at", flags.pause_at, "Saves a checkpoint after this step and stops, as Ctrl-C does")
      ->check(positive);
  app.add_option_function<std::string>(
         "--resume", [&flags](const std::string& path) { flags.resume = path; },
         "Goes on from a checkpoint (default: the one in --out)")
      ->expected(0, 1)
      ->type_name("FILE");
  app.footer(
      "The loss is measured every 250 steps, and the best weights are kept in model.safetensors, whose metadata "
      "holds the alphabet. Each measurement, Ctrl-C and SIGTERM save checkpoint.safetensors in --out. Without "
      "--out, stopping saves char_lm_checkpoint.safetensors in the current folder.");
}

}  // namespace char_lm
