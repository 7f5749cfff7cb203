// Fine-tunes a pretrained GPT-2 on a text, with full or sparse attention, and writes a folder that transformers loads.

#include <iomanip>
#include <optional>

#include "examples/common/command_line.h"
#include "examples/common/text_file.h"
#include "examples/finetune_gpt2/folder.h"
#include "examples/finetune_gpt2/tokenizer.h"

namespace gpt2 {
namespace {

namespace fs = std::filesystem;
using examples::require;
using examples::users_path;
using std::int64_t;

struct Flags {
  std::string model, pattern = "causal", device = "best", prompt = "\n";
  std::optional<std::string> data, out, logits;
  std::optional<int64_t> context;
  int64_t steps = 100, batch = 4, window = 64, sample = 60;
  double learning_rate = 1e-4;
  std::uint64_t seed = 0;
};

Pattern pattern_for(const Flags& flags, int64_t n) {
  const Pattern causal = patterns::causal(n);
  if (flags.pattern == "causal") return causal;
  const Pattern window = patterns::window(n, flags.window - 1);
  if (flags.pattern == "window") return causal & window;
  // GPT-2's heads park their spare attention on the first token, so keeping it in sight keeps the model working.
  const Pattern anchored = window | patterns::global(n, {0});
  return causal & (flags.pattern == "strided" ? anchored | patterns::dilated(n, n, flags.window) : anchored);
}

void save_logits(const fs::path& path, Model& model, const std::vector<int64_t>& prompt) {
  require(std::ssize(prompt) <= model.context(),
          "the prompt has " + std::to_string(prompt.size()) + " tokens, more than --context");
  const NoGrad no_grad;
  model.eval();
  const Tensor tokens = tensor(prompt, model.device());
  save_safetensors(path, {{"tokens", tokens}, {"logits", squeeze(model(unsqueeze(tokens, 0)), 0)}});
}

void fine_tune(Model& model, const Tensor& text, const Flags& flags) {
  nn::AdamW optimizer(examples::decay_groups(model));
  const nn::CosineSchedule schedule{flags.learning_rate, flags.steps / 10, flags.steps, flags.learning_rate / 10};
  for (int64_t step = 1; step <= flags.steps; ++step) {
    optimizer.zero_grad();
    const Tensor loss = examples::batch_loss(model, text, flags.batch);
    backward(loss);
    nn::clip_grad_norm_(model.parameters(), 1);
    optimizer.set_learning_rate(schedule(step - 1));
    optimizer.step();
    if (step % 10 == 0)
      std::cout << "step " << step << '/' << flags.steps << "  loss " << loss.item<double>() << '\n' << std::flush;
  }
}

void run(const Flags& flags) {
  constexpr int64_t kUsualContext = 128, kMostHeldOut = 4096;
  const Device device = Device::parse(flags.device);
  const fs::path original = users_path(flags.model);
  const Config config = read_config(original);
  const int64_t context = flags.context.value_or(std::min(kUsualContext, config.positions));
  require(context <= config.positions,
          "--context is above the model's " + std::to_string(config.positions) + " positions");
  const Tokenizer tokenizer(original);
  require(tokenizer.size() <= config.vocabulary, "the tokenizer has more tokens than the model");
  const std::vector<int64_t> prompt = tokenizer.encode(flags.prompt, "the prompt");
  require(!prompt.empty(), "the prompt is empty");
  const std::vector<int64_t> tokens =
      flags.data ? tokenizer.encode(examples::read_text(users_path(*flags.data)), *flags.data) : std::vector<int64_t>();
  const int64_t held_out = std::min(std::ssize(tokens) / 10, kMostHeldOut);
  require(!flags.data || (held_out > 1 && std::ssize(tokens) - held_out > context),
          flags.data.value_or("") + " is too short: it has " + std::to_string(tokens.size()) +
              " tokens; lower --context or add text");
  const fs::path folder = flags.out ? examples::output_folder(*flags.out) : fs::path();
  require(!flags.out || !fs::equivalent(folder, original), "--out would overwrite the original model");

  Model model(config, pattern_for(flags, context));
  load_weights(model, original);
  model.to(device);
  manual_seed(flags.seed);
  std::cout << model.parameter_count() << " parameters, " << flags.pattern << " attention on " << device << '\n'
            << std::fixed << std::setprecision(4);

  std::optional<double> loss;
  if (flags.data) {
    const std::vector<Tensor> parts =
        split_with_sizes(tensor(tokens, device), {std::ssize(tokens) - held_out, held_out});
    std::cout << tokens.size() << " tokens\nval_loss_before=" << examples::evaluate(model, parts[1], flags.batch)
              << '\n'
              << std::flush;
    fine_tune(model, parts[0], flags);
    loss = examples::evaluate(model, parts[1], flags.batch);
  }
  if (flags.out) export_folder(model, original, folder);
  if (flags.logits) save_logits(users_path(*flags.logits), model, prompt);
  std::cout << "--- sample ---\n"
            << tokenizer.decode(examples::sample(model, prompt, flags.sample)) << "\n--------------\n";
  if (loss) std::cout << "val_loss=" << *loss << '\n';
}

void declare(CLI::App& app, Flags& flags) {
  app.description(
      "Fine-tunes a pretrained GPT-2 on a text, prints a sample, and ends with the loss on the text's end, which it "
      "never trains on.");
  app.option_defaults()->always_capture_default();
  const CLI::Range positive(1, INT32_MAX);
  app.add_option("--model", flags.model, "A Hugging Face GPT-2 folder, with weights in safetensors")
      ->required()
      ->type_name("DIR");
  app.add_option("--data", flags.data, "A UTF-8 text (default: no training)")->type_name("FILE");
  app.add_option("--pattern", flags.pattern,
                 "anchored is a window and the first token; strided adds every window-th token before")
      ->check(CLI::IsMember({"causal", "window", "anchored", "strided"}));
  app.add_option("--window", flags.window, "Tokens in the window")->check(positive);
  app.add_option("--context", flags.context, "Tokens that the model reads at once (default: 128)")->check(positive);
  app.add_option("--steps", flags.steps, "Training steps")->check(positive);
  app.add_option("--batch", flags.batch, "Stretches of text in a step")->check(positive);
  app.add_option("--learning-rate", flags.learning_rate, "Its peak")->check(CLI::PositiveNumber);
  app.add_option("--prompt", flags.prompt, "How the sample begins")->default_str("a new line");
  app.add_option("--sample", flags.sample, "Tokens to write")->check(CLI::Range(0, INT32_MAX));
  app.add_option("--out", flags.out, "A folder for the result, which transformers can load")->type_name("DIR");
  app.add_option("--logits", flags.logits, "Saves the prompt's tokens and logits as safetensors")->type_name("FILE");
  examples::add_common_flags(app, flags);
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) { return examples::run_main(argc, argv, "finetune_gpt2", gpt2::declare, gpt2::run); }
