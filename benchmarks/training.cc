// Whole steps, and the cost of the tape itself.

#include "benchmarks/timing.h"

namespace lacuna::benchmarks {
namespace {

using std::int64_t;

constexpr int64_t kSymbols = 65;

struct GptShape {
  int64_t layers, width, heads, batch, context;
};

struct Gpt : nn::Module {
  explicit Gpt(const GptShape& shape)
      : symbols(kSymbols, shape.width),
        norm(shape.width),
        head(shape.width, kSymbols),
        pattern(patterns::causal(shape.context)) {
    for (int64_t layer = 0; layer < shape.layers; ++layer)
      blocks.emplace_back(shape.width, shape.heads, nn::TransformerBlockOptions{.activation = gelu_tanh});
    add_module("symbols", symbols);
    add_module("blocks", blocks);
    add_module("norm", norm);
    add_module("head", head);
  }

  Tensor loss(const Tensor& tokens, const Tensor& targets) const {
    Tensor x = to(symbols(tokens), usual_dtype(tokens.device()));
    for (const nn::TransformerBlock& block : blocks) x = block(x, pattern);
    return cross_entropy(head(norm(x)), targets);
  }

  nn::Embedding symbols;
  nn::ModuleList<nn::TransformerBlock> blocks;
  nn::LayerNorm norm;
  nn::Linear head;
  Pattern pattern;
};

/// Forward, backward and AdamW. A peer gets the weights as they are after a step, and the loss and gradients
/// that those give.
void add_gpt(const std::string& device, const GptShape& shape) {
  const auto prepare = [=](Device place) {
    const auto model = std::make_shared<Gpt>(shape);
    model->to(place);
    const auto optimizer = std::make_shared<nn::AdamW>(model->parameters());
    const auto draw = [&] { return randint(0, kSymbols, {shape.batch, shape.context}, {DType::i64, place}); };
    const Tensor tokens = draw(), targets = draw();
    const auto step = [=] {
      optimizer->zero_grad();
      const Tensor loss = model->loss(tokens, targets);
      backward(loss);
      optimizer->step();
      return detach(loss);
    };
    const auto constants = [=] {
      TensorMap all = model->parameters();
      const Tensor loss = model->loss(tokens, targets);
      optimizer->zero_grad();
      backward(loss);
      std::vector<Tensor> gradients;
      for (const auto& [name, weight] : all) gradients.push_back(reshape(weight.grad(), {-1}));
      all.insert({{"tokens", tokens}, {"targets", targets}, {"out", loss}, {"gradients", cat(gradients, 0)}});
      return all;
    };
    const int64_t per_token =
        6 * (model->parameter_count() - kSymbols * shape.width) + 7 * shape.layers * shape.width * shape.context;
    return Work{.forward = step, .constants = constants, .flops = static_cast<double>(per_token * tokens.numel())};
  };
  add_benchmarks(device, joined("gpt/", shape.layers, "x", shape.width), prepare, {Passes::forward, Passes::launched});
}

/// 1,000 recorded ops on scalars and their backward pass, so milliseconds read as microseconds for each.
Work scalar_ops(Device /*device*/) {
  const Tensor w = tensor(0.999F).requires_grad(true), b = tensor(0.001F).requires_grad(true);
  return {[=] {
    Tensor x = b;
    for (int i = 0; i < 500; ++i) x = x * w + b;
    backward(x);
    return detach(x);
  }};
}

}  // namespace

void add_training_benchmarks() {
  for (const char* device : {"cpu", "cuda"})
    add_gpt(device, {.layers = 4, .width = 128, .heads = 4, .batch = 12, .context = 64});
  add_gpt("cuda", {.layers = 6, .width = 384, .heads = 6, .batch = 64, .context = 256});
  add_benchmarks("cpu", "scalar_ops", scalar_ops, {Passes::forward});
}

}  // namespace lacuna::benchmarks
