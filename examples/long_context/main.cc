// Trains one small model with dense attention, a window, and each kind of sparsity that a model can learn. Read
// model.h first.

#include <chrono>
#include <iomanip>

#include "examples/common/command_line.h"
#include "examples/common/text_file.h"
#include "examples/long_context/model.h"
#include "examples/long_context/tasks.h"

namespace long_context {
namespace {

constexpr int kShortest = 4 * kPairs;
constexpr std::array kMethods{"dense", "window", "moba", "nsa", "dsa"};

struct Flags {
  std::optional<std::string> data, out;
  std::vector<std::string> methods{kMethods.begin(), kMethods.end()};
  std::string device = "best";
  int length = 512, batch = 8, steps = 600, layers = 1, heads = 2, width = 64, block = 8;
  std::optional<int> budget, key_heads;
  double learning_rate = 5e-3;
  std::uint64_t seed = 0;
};

using Draw = std::function<Batch(int64_t batch, int64_t length, Generator&)>;

struct Task {
  int64_t vocabulary;
  Draw train, test;
};

Task task_for(const Flags& flags, Device device) {
  if (!flags.data) {
    const Draw draw = [=](int64_t batch, int64_t length, Generator& generator) {
      return recall_batch(batch, length, generator, device);
    };
    return {int64_t{3} * kKinds, draw, draw};
  }
  const std::string text = examples::read_text(examples::users_path(*flags.data));
  const Tensor bytes = to(tensor(std::vector<std::uint8_t>(text.begin(), text.end())), {DType::i64, device});
  const int64_t held_out = bytes.numel() / 10;
  examples::require(held_out > flags.length,
                    *flags.data + " is too short: its last tenth, which is held out, must be longer than --length");
  const auto from = [&](const Tensor& part) -> Draw {
    return
        [=](int64_t batch, int64_t length, Generator& generator) { return text_batch(part, batch, length, generator); };
  };
  return {256, from(slice(bytes, 0, 0, -held_out)), from(slice(bytes, 0, -held_out, bytes.numel()))};
}

void require_finite(const Tensor& x) {
  examples::require(all(isfinite(x)).item<bool>(), "training has diverged; lower --learning-rate");
}

/// NSA's compressions start as means, whose weights of 1 / block would be lost in steps of the usual size.
std::vector<nn::ParameterGroup> parameter_groups(const Model& model, int block) {
  std::vector<nn::ParameterGroup> groups(1);
  for (const auto& [name, weight] : model.parameters()) {
    if (name.find("compress") == std::string::npos)
      groups[0].parameters[name] = weight;
    else
      groups.push_back({.parameters = {{name, weight}}, .learning_rate_scale = 1.0 / block});
  }
  return groups;
}

/// A fresh model finds next to no signal in a long sequence, so the first steps take more and shorter ones, and DSA's
/// indexer warms up on those. Returns the milliseconds of a step at the full length.
double train(Model& model, const Task& task, const Flags& flags, Device device) {
  nn::AdamW optimizer(parameter_groups(model, flags.block), {.beta2 = 0.99});
  const nn::CosineSchedule schedule{flags.learning_rate, flags.steps / 20, flags.steps, flags.learning_rate / 10};
  Generator generator(flags.seed + 1);
  const auto run_steps = [&](int begin, int end, int64_t length, Stage stage) {
    CapturedStep take_step(device, [&] {
      const auto [tokens, answers] = task.train(int64_t{flags.batch} * flags.length / length, length, generator);
      Tensor extra_loss = zeros({}, device);
      Tensor loss = cross_entropy(model(tokens, answers.size(1), stage, &extra_loss), answers);
      optimizer.zero_grad();
      backward(loss + extra_loss);
      optimizer.step();
      return loss;
    });
    for (int step = begin; step < end; ++step) {
      optimizer.set_learning_rate(schedule(step));
      const Tensor loss = take_step();
      if (step + 1 < end) continue;
      std::cout << "  step " << step + 1 << "  length " << length << "  loss " << loss.item<double>() << '\n'
                << std::flush;
      require_finite(loss);
    }
  };
  // Before the model has found a use for any key, the penalty would close all the gates.
  constexpr double kGatePenalty = 0.3;
  const int warm_up = flags.steps * 3 / 5;
  run_steps(0, flags.steps * 2 / 5, kShortest, {true, 0});
  run_steps(flags.steps * 2 / 5, warm_up, std::llround(std::sqrt(kShortest * flags.length)), {true, kGatePenalty});
  const auto start = std::chrono::steady_clock::now();
  run_steps(warm_up, flags.steps, flags.length, {false, kGatePenalty});
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count() /
         (flags.steps - warm_up);
}

/// The share of right answers, or for a text the loss, on batches that every method shares and none has seen.
double test(const Model& model, const Task& task, const Flags& flags) {
  constexpr int kBatches = 16;
  Generator generator(flags.seed + 2);
  double total = 0;
  for (int batch = 0; batch < kBatches; ++batch) {
    const auto [tokens, answers] = task.test(flags.batch, flags.length, generator);
    const Tensor scores = model(tokens, answers.size(1));
    require_finite(scores);
    total += (flags.data ? cross_entropy(scores, answers) : mean(to(eq(argmax(scores, -1), answers), DType::f32)))
                 .item<double>();
  }
  return total / kBatches;
}

/// Of the pairs that dense causal attention reads.
double share_read(const Pattern& selected, const ModelShape& shape) {
  const int64_t length = selected.shape()[-1], matrices = selected.shape().numel() / length / length;
  double pairs = static_cast<double>(selected.nnz()) / static_cast<double>(matrices);
  for (int64_t seen = 1; shape.method == "nsa" && seen <= length; ++seen) {
    const int64_t window_and_compressed = std::min<int64_t>(seen, shape.block) + seen / shape.block;
    pairs += static_cast<double>(window_and_compressed);
  }
  return 2 * pairs / static_cast<double>(length * (length + 1));
}

void run(const Flags& flags) {
  const Device device = Device::parse(flags.device);
  const int budget = flags.budget.value_or(flags.length / 16);
  examples::require(flags.width % flags.heads == 0, "--heads must divide --width");
  const int key_heads = flags.key_heads.value_or(flags.heads);
  examples::require(flags.heads % key_heads == 0, "--key-heads must divide --heads");
  examples::require(budget / flags.block >= 4, "the budget of " + std::to_string(budget) +
                                                   " keys must hold 4 blocks: raise --budget or lower --block");
  const Task task = task_for(flags, device);
  const std::filesystem::path folder = flags.out ? examples::output_folder(*flags.out) : "";
  const char* measure = flags.data ? "val_loss" : "recall";
  std::ostringstream table;
  table << "method" << std::setw(10) << measure << "  keys read  ms/step\n" << std::fixed;
  double result = 0;
  for (const std::string& method : flags.methods) {
    std::cout << method << " on " << device << '\n';
    manual_seed(flags.seed);
    const ModelShape shape{method, flags.layers, flags.heads, key_heads, flags.width, budget, flags.block};
    Model model(task.vocabulary, shape);
    model.to(device);
    const double milliseconds = train(model, task, flags, device);

    const NoGrad no_grad;
    // An indexer that has diverged still chooses keys, so neither the loss nor the scores need show it.
    for (const auto& [name, weight] : model.parameters()) require_finite(weight);
    result = test(model, task, flags);
    Generator generator(flags.seed + 2);
    const Pattern selected = model.selected_by_first_layer(task.test(1, flags.length, generator).tokens);
    table << std::left << std::setw(6) << method << std::right << std::setprecision(3) << std::setw(10) << result
          << std::setprecision(1) << std::setw(10) << 100 * share_read(selected, shape) << '%' << std::setw(9)
          << milliseconds << '\n';
    if (method == flags.methods.back())
      std::cout << "What its first layer selects, with a row for each stretch of queries:\n"
                << to_text(selected, {.most_cells = 32, .most_matrices = 1});
    if (!flags.out) continue;
    examples::set_aside(folder / (method + ".svg"));
    save_svg(folder / (method + ".svg"), selected, {.most_cells = 128});
  }
  std::cout << '\n' << table.str() << measure << '=' << result << '\n';
}

void declare(CLI::App& app, Flags& flags) {
  const auto count = [&](const char* name, auto& value, const char* meaning, int least = 1) {
    return app.add_option(name, value, meaning)->check(CLI::Range(least, 1 << 24));
  };
  app.description("Compares dense attention, a window, MoBA, NSA and DSA on recall from a long context, or on a text.");
  app.option_defaults()->always_capture_default();
  app.add_option("--data", flags.data, "A text to model, in place of the recall task");
  app.add_option("--methods", flags.methods, "Which to train, with commas; the last line is for the last")
      ->delimiter(',')
      ->check(CLI::IsMember(std::vector<std::string>(kMethods.begin(), kMethods.end())));
  app.add_option("--out", flags.out, "A folder for a picture of what each method selects");
  count("--length", flags.length, "Tokens in a sequence", kShortest);
  count("--budget", flags.budget, "Keys for each token; a sixteenth of the length by default");
  count("--block", flags.block, "Keys in a block of MoBA or NSA");
  count("--batch", flags.batch, "Sequences in a step");
  count("--steps", flags.steps, "For each method");
  count("--layers", flags.layers, "Of the model");
  count("--heads", flags.heads, "In each layer");
  count("--key-heads", flags.key_heads, "For keys and values; as many as --heads by default");
  count("--width", flags.width, "Of the model");
  app.add_option("--learning-rate", flags.learning_rate, "At its peak")->check(CLI::PositiveNumber);
  examples::add_common_flags(app, flags);
}

}  // namespace
}  // namespace long_context

int main(int argc, char** argv) {
  return examples::run_main(argc, argv, "long_context", long_context::declare, long_context::run);
}
