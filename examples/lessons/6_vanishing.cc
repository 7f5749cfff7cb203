// Vanishing gradients, watched with hooks.

#include <lacuna/lacuna.h>

#include <iomanip>
#include <iostream>

using namespace lacuna;

namespace {

using Layer = std::function<Tensor(const Tensor& h, const Tensor& weight)>;

// Prints the size of the gradient after every fifth of 20 layers, as it travels back from the loss.
void watch(const char* name, const Layer& layer) {
  manual_seed(0);
  std::cout << std::left << std::setw(10) << name << std::scientific << std::setprecision(0);
  Tensor h = randn({16, 64}, DType::f64).requires_grad(true);
  for (int depth = 0; depth < 20; ++depth) {
    if (depth % 5 == 0) {
      register_hook(h, [](const Tensor& g) { std::cout << "  " << sqrt(mean(g * g)).item<double>(); });
    }
    h = layer(h, randn({64, 64}, DType::f64) / 8);
  }
  backward(h, {.seed = randn_like(h)});
  std::cout << '\n';
}

}  // namespace

int main() {
  const KeepValues keep;
  const Tensor x = tensor(0.0).requires_grad(true);
  save_svg("6_vanishing.svg", Tape(sigmoid(sigmoid(sigmoid(x))), {{"x", x}}));

  std::cout << "at layer    15     10     5      0\n";
  watch("sigmoid", [](auto& h, auto& w) { return sigmoid(linear(h, w)); });
  watch("relu", [](auto& h, auto& w) { return relu(linear(h, w)); });
  watch("scaled", [](auto& h, auto& w) { return relu(linear(h, w * 1.414)); });
  watch("residual", [](auto& h, auto& w) { return h + sigmoid(linear(h, w)); });

  const Tensor bias = full({4}, -10).requires_grad(true);
  const Tensor dead = relu(randn({8, 4}) + bias);
  std::cout << '\n' << flows_to(dead, bias).message << '\n';
}
