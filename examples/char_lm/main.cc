// Trains a character-level GPT with sliding-window attention, and lets it write.
// Read gpt.h for the model and train.cc for the loop; this file handles the command line and the files.

#include <fstream>
#include <iomanip>
#include <iostream>

#include "examples/char_lm/text.h"
#include "examples/char_lm/train.h"
#include "examples/common/command_line.h"

namespace char_lm {
namespace {

namespace fs = std::filesystem;
using examples::users_path;
using std::int64_t;

struct Preset {
  GptShape shape;
  Recipe recipe;
  DType gpu_dtype;
};

constexpr Preset kSmall{{.layers = 4, .heads = 4, .width = 128, .context = 64, .window = 32, .dropout = 0},
                        {.steps = 2000, .batch = 12, .learning_rate = 3e-3},
                        DType::f32};
constexpr Preset kBase{{.layers = 6, .heads = 6, .width = 384, .context = 256, .window = 128, .dropout = 0.2},
                       {.steps = 3000, .batch = 64, .learning_rate = 1e-3},
                       DType::bf16};

struct Flags {
  std::optional<std::string> data, out;
  std::string preset = "small", device = "best", prompt;
  std::optional<int64_t> steps, window;
  std::uint64_t seed = 0;
};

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

void run(const Flags& flags) {
  Preset preset = flags.preset == "base" ? kBase : kSmall;
  preset.recipe.steps = flags.steps.value_or(preset.recipe.steps);
  preset.shape.window = flags.window.value_or(preset.shape.window);
  const Device device = Device::parse(flags.device);

  const std::string name = flags.data.value_or("Lacuna's own text");
  const std::string text = flags.data ? read_text(users_path(name)) : std::string(own_text());
  const Vocabulary vocabulary(text, name);
  const std::vector<int64_t> tokens = vocabulary.encode(text, name);
  if (const int64_t least = 10 * (preset.shape.context + 1); std::ssize(tokens) < least) {
    throw std::runtime_error(name + " is too short: it has " + std::to_string(tokens.size()) + " characters, and the " +
                             flags.preset + " preset needs " + std::to_string(least));
  }
  const std::vector<int64_t> prompt =
      flags.prompt.empty() ? std::vector{tokens.front()} : vocabulary.encode(flags.prompt, "the prompt");
  const fs::path folder = flags.out ? examples::output_folder(*flags.out) : fs::path();

  manual_seed(flags.seed);
  const DType dtype = device.is_cuda() ? preset.gpu_dtype : DType::f32;
  Gpt model(vocabulary.size(), preset.shape, dtype);
  model.to(device);
  std::cout << name << ": " << tokens.size() << " characters, " << vocabulary.size() << " distinct\n"
            << flags.preset << " model: " << model.parameter_count() << " parameters, window " << preset.shape.window
            << ", " << dtype << " on " << device << '\n'
            << std::flush;

  const int64_t held_out = std::ssize(tokens) / 10;
  const std::vector<Tensor> parts = split_with_sizes(tensor(tokens, device), {std::ssize(tokens) - held_out, held_out});
  const std::vector<CurvePoint> curve = train(model, parts[0], parts[1], preset.recipe);

  if (flags.out) {
    save_safetensors(folder / "model.safetensors", model.parameters(),
                     {{"alphabet", vocabulary.alphabet()},
                      {"preset", flags.preset},
                      {"window", std::to_string(preset.shape.window)}});
    write_curve(folder / "loss.csv", curve);
    std::cout << "Wrote model.safetensors and loss.csv in " << folder.string() << '\n';
  }
  constexpr int64_t kSampleLength = 500;
  std::cout << "\n--- sample ---\n" << vocabulary.decode(sample(model, prompt, kSampleLength)) << "\n--------------\n";
  const double loss = evaluate(model, parts[1]);
  std::cout << "val_loss=" << std::fixed << std::setprecision(4) << loss << '\n';
}

void declare(CLI::App& app, Flags& flags) {
  app.description(
      "Trains a character-level GPT with sliding-window attention, prints a sample, and ends with the loss on "
      "the last tenth of the text, which it never trains on.");
  const CLI::Range positive(1, INT32_MAX);
  app.add_option("--data", flags.data, "A UTF-8 text (default: Lacuna's own manual and sources)")->type_name("FILE");
  app.add_option("--preset", flags.preset, "small suits a CPU, and base a GPU")
      ->check(CLI::IsMember({"small", "base"}))
      ->capture_default_str();
  app.add_option("--steps", flags.steps, "Training steps (default: 2000 for small, 3000 for base)")->check(positive);
  examples::add_common_flags(app, flags);
  app.add_option("--window", flags.window, "Tokens that each attends to (default: 32 for small, 128 for base)")
      ->check(positive);
  app.add_option("--prompt", flags.prompt, "How the sample begins (default: as the text does)");
  app.add_option("--out", flags.out, "A folder for the best weights and the loss curve")->type_name("DIR");
}

}  // namespace
}  // namespace char_lm

int main(int argc, char** argv) { return examples::run_main(argc, argv, "char_lm", char_lm::declare, char_lm::run); }
