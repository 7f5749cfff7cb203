// Trains a small model with sparse attention to repeat the token from three places earlier.

#include <lacuna/lacuna.h>

#include <iostream>

using namespace lacuna;

namespace {

constexpr std::int64_t kSymbols = 10, kLength = 16, kWidth = 32, kDelay = 3;

struct Model : nn::Module {
  Model() {
    add_module("symbols", symbols);
    add_module("positions", positions);
    add_module("block", block);
    add_module("head", head);
  }

  Tensor operator()(const Tensor& tokens) const { return head(block(symbols(tokens) + positions.weight, pattern)); }

  Pattern pattern = patterns::causal(kLength) & patterns::window(kLength, 4);
  nn::Embedding symbols{kSymbols, kWidth}, positions{kLength, kWidth};
  nn::TransformerBlock block{kWidth, 2};
  nn::Linear head{kWidth, kSymbols};
};

}  // namespace

int main() try {
  const Device device = Device::best();
  Model model;
  model.to(device);
  nn::AdamW optimizer(model.parameters(), {.learning_rate = 1e-2});
  for (int step = 0; step <= 150; ++step) {
    const Tensor tokens = randint(0, kSymbols, {8, kLength}, {DType::i64, device});
    const Tensor loss = cross_entropy(slice(model(tokens), 1, kDelay, kLength), slice(tokens, 1, 0, -kDelay));
    optimizer.zero_grad();
    backward(loss);
    optimizer.step();
    if (step % 50 == 0) std::cout << "step " << step << ": loss " << loss.item<double>() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
