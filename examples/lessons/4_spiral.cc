// An MLP learns to tell two spirals apart.

#include <lacuna/lacuna.h>

#include <iomanip>
#include <iostream>
#include <numbers>

using namespace lacuna;

int main() {
  const Tensor labels = cat({zeros({100}, DType::i64), ones({100}, DType::i64)});
  const Tensor radius = 0.1 + 0.9 * rand({200}, DType::f64);
  const Tensor angle = 8 * radius + std::numbers::pi * to(labels, DType::f64);
  const Tensor points = stack({radius * cos(angle), radius * sin(angle)}, 1);

  nn::MLP model(2, 32, 2, {.activation = lacuna::tanh});
  model.to(DType::f64);
  nn::AdamW optimizer(model.parameters(), {.learning_rate = 0.03});

  {
    const KeepValues keep;
    TensorMap names = model.parameters();
    names["points"] = points;
    save_svg("4_spiral.svg", Tape(cross_entropy(model(points), labels), names));
  }

  std::cout << std::fixed << std::setprecision(2);
  for (int step = 0; step <= 300; ++step) {
    const Tensor scores = model(points);
    const Tensor loss = cross_entropy(scores, labels);
    optimizer.zero_grad();
    backward(loss);
    optimizer.step();
    if (step % 100 != 0) continue;
    const auto right = sum(eq(argmax(scores, 1), labels)).item<int>();
    std::cout << "step " << step << ": loss " << loss.item<double>() << ", " << right << " of 200 right\n";
  }

  const NoGrad no_grad;
  for (int row = -9; row <= 9; ++row) {
    const Tensor line = stack({arange(-20, 21, 1, DType::f64) / 20, full({41}, row / -9.0, DType::f64)}, 1);
    for (const int label : argmax(model(line), 1).to_vector<int>()) std::cout << (label == 0 ? '.' : '#');
    std::cout << '\n';
  }
}
