#pragma once

#include <iomanip>
#include <optional>

#include "examples/common/command_line.h"
#include "examples/common/language_model.h"
#include "examples/common/text_file.h"
#include "examples/common/tokenizer.h"

// What the examples that fine-tune a pretrained language model share.

namespace examples {

struct TuningFlags {
  std::string model, pattern = "causal", device = "best", prompt = "\n";
  std::optional<std::string> data, out, logits;
  std::optional<std::int64_t> context;
  std::int64_t steps = 100, batch = 4, window = 64, sample = 60;
  double learning_rate = 1e-4, temperature = 0.8;
  std::uint64_t seed = 0;
};

inline void add_tuning_flags(CLI::App& app, TuningFlags& flags) {
  app.option_defaults()->always_capture_default();
  const CLI::Range positive(1, INT32_MAX);
  app.add_option("--model", flags.model, "A Hugging Face folder, with weights in safetensors")
      ->required()
      ->type_name("DIR");
  app.add_option("--prompt", flags.prompt, "How the sample begins")->default_str("a new line");
  app.add_option("--sample", flags.sample, "Tokens to write")->check(CLI::Range(0, INT32_MAX));
  app.add_option("--temperature", flags.temperature, "0 always takes the likeliest token")
      ->check(CLI::Range(0.0, 100.0));
  app.add_option("--data", flags.data, "A UTF-8 text (default: no training)")->type_name("FILE");
  app.add_option("--pattern", flags.pattern,
                 "anchored is a window and the first token; strided adds every window-th token before")
      ->check(CLI::IsMember({"causal", "window", "anchored", "strided"}));
  app.add_option("--window", flags.window, "Tokens in the window")->check(positive);
  app.add_option("--context", flags.context, "Tokens in a stretch of text (default: 128)")->check(positive);
  app.add_option("--steps", flags.steps, "Training steps")->check(positive);
  app.add_option("--batch", flags.batch, "Stretches of text in a step")->check(positive);
  app.add_option("--learning-rate", flags.learning_rate, "Its peak")->check(CLI::PositiveNumber);
  app.add_option("--out", flags.out, "A folder for the result, which transformers can load")->type_name("DIR");
  app.add_option("--logits", flags.logits, "Saves the prompt's tokens and logits as safetensors")->type_name("FILE");
  add_common_flags(app, flags);
  app.footer(
      "The last tenth of the text is held out, up to 4,096 tokens. --out gets float32 weights, with which "
      "transformers will use full causal attention, whatever --pattern was.\n\n"
      "Each field of config.json and tokenizer.json is followed, is known to change no result, or is refused by "
      "name. If you know that a refused field does not matter, delete it. Of the model, its sizes and tied "
      "weights are followed. A sliding_window, is_causal: false and quantised weights are refused.\n\n"
      "The vocabulary must be byte-level BPE, as in GPT-2, SmolLM, Llama 3 and Qwen, without dropout or prefixes "
      "and suffixes of words. SentencePiece, as in Llama 2, is refused. A byte that has no token is left out, or "
      "is an error if the tokenizer has an unk_token or byte_fallback.\n\n"
      "Text may be split by Digits and by an Isolated Split at a regular expression, and then by ByteLevel. For "
      "GPT-2's tokenizer, an add_prefix_space in tokenizer_config.json overrules that of tokenizer.json; for "
      "others, the two must agree. The only normalizer is NFC, under which text with combining marks, or in a "
      "script that it may change, is refused. As in transformers, padding and truncation are not applied.\n\n"
      "Added tokens follow lstrip, rstrip and normalized, and a template or add_bos_token may put them round a "
      "text. split_special_tokens is refused, and so is a text that holds a single_word token.\n\n"
      "The AutoTokenizer of transformers 5 may split by its class's own rule, and not as tokenizer.json says. For "
      "SmolLM2, its ids then differ after several blanks before a digit, and at digits outside ASCII.");
}

inline lacuna::Pattern pattern_for(const TuningFlags& flags, std::int64_t n) {
  using namespace lacuna;
  const Pattern causal = patterns::causal(n);
  if (flags.pattern == "causal") return causal;
  const Pattern window = patterns::window(n, flags.window - 1);
  if (flags.pattern == "window") return causal & window;
  // Heads park their spare attention on the first token, so keeping it in sight keeps the model working.
  const Pattern anchored = window | patterns::global(n, {0});
  return causal & (flags.pattern == "strided" ? anchored | patterns::dilated(n, n, flags.window) : anchored);
}

/// What the flags name, read and checked before the weights are.
struct TuningJob {
  TuningJob(const TuningFlags& flags, std::int64_t positions, std::int64_t vocabulary)
      : context(flags.context.value_or(std::min<std::int64_t>(128, positions))),
        tokenizer(users_path(flags.model)),
        prompt(tokenizer.encode(flags.prompt, "the prompt")) {
    constexpr std::int64_t kMostHeldOut = 4096;
    require(context <= positions, "--context is above the model's " + std::to_string(positions) + " positions");
    require(tokenizer.size() <= vocabulary, "the tokenizer has more tokens than the model");
    require(!prompt.empty(), "the prompt is empty");
    if (flags.data) text = tokenizer.encode(read_text(users_path(*flags.data)), *flags.data);
    held_out = std::min(std::ssize(text) / 10, kMostHeldOut);
    require(!flags.data || (held_out > 1 && std::ssize(text) - held_out > context),
            flags.data.value_or("") + " is too short: it has " + std::to_string(text.size()) +
                " tokens; lower --context or add text");
    if (flags.out) out = output_folder(*flags.out);
    require(!flags.out || !std::filesystem::equivalent(out, users_path(flags.model)),
            "--out would overwrite the original model");
  }

  std::int64_t context, held_out = 0;
  Tokenizer tokenizer;
  std::vector<std::int64_t> prompt, text;
  std::filesystem::path out;
};

/// Trains the parameters that are not frozen, and returns the loss on the text's end, which they never see.
template <class Model>
double fine_tune(Model& model, const TuningJob& job, const TuningFlags& flags) {
  using namespace lacuna;
  const std::vector<Tensor> parts =
      split_with_sizes(tensor(job.text, model.device()), {std::ssize(job.text) - job.held_out, job.held_out});
  const auto held_out_loss = [&] { return unless_diverged(evaluate(model, parts[1], flags.batch)); };
  const double before = held_out_loss();
  std::cout << std::fixed << std::setprecision(4) << job.text.size() << " tokens\nval_loss_before=" << before << '\n'
            << std::flush;
  nn::AdamW optimizer(decay_groups(model));
  const nn::CosineSchedule schedule{flags.learning_rate, flags.steps / 10, flags.steps, flags.learning_rate / 10};
  for (std::int64_t step = 1; step <= flags.steps; ++step) {
    optimizer.zero_grad();
    const Tensor loss = batch_loss(model, parts[0], flags.batch);
    backward(loss);
    nn::clip_grad_norm_(model.parameters(), 1);
    optimizer.set_learning_rate(schedule(step - 1));
    optimizer.step();
    if (step % 10 != 0) continue;
    const double shown = unless_diverged(loss.item<double>());
    std::cout << "step " << step << '/' << flags.steps << "  loss " << shown << '\n' << std::flush;
  }
  return held_out_loss();
}

/// The prompt's tokens and their logits, for checking the model against another implementation.
template <class Model>
lacuna::TensorMap logits_of(Model& model, const std::vector<std::int64_t>& prompt) {
  require(std::ssize(prompt) <= model.context(),
          "the prompt has " + std::to_string(prompt.size()) + " tokens, more than --context");
  const lacuna::NoGrad no_grad;
  model.eval();
  const lacuna::Tensor tokens = lacuna::tensor(prompt, model.device());
  return {{"tokens", tokens}, {"logits", model(unsqueeze(tokens, 0))[0]}};
}

}  // namespace examples
