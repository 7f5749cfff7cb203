// Three optimizers, written by hand, go down a narrow valley.

#include <lacuna/lacuna.h>

#include <cmath>
#include <iomanip>
#include <iostream>

using namespace lacuna;

namespace {

constexpr int kSteps = 40;

Tensor start() { return tensor({-10.0, 1.0}).requires_grad(true); }
Tensor valley(const Tensor& point) { return sum(tensor({1.0, 50.0}) * point * point) / 2; }

// Takes the steps with a rule of our own and with the library's optimizer, and returns the way that the first went.
template <class Optimizer, class Options>
plots::Series descend(const char* name, const Options& options, const std::function<Tensor(const Tensor&)>& move) {
  const Tensor point = start(), twin = start();
  Optimizer optimizer({twin}, options);
  plots::Series way{name};
  for (int step = 0; step < kSteps; ++step) {
    way.x.push_back(point[0].item<double>());
    way.y.push_back(point[1].item<double>());
    optimizer.zero_grad();
    backward(valley(twin));
    optimizer.step();

    const Tensor gradient = grad(valley(point), {point})[0];
    const NoGrad no_grad;
    point -= options.learning_rate * move(gradient);
  }
  std::cout << std::left << std::setw(9) << name << std::fixed << std::setprecision(3) << "loss "
            << valley(point).item<double>() << ", as the library's: " << allclose(point, twin) << '\n';
  return way;
}

}  // namespace

int main() {
  const auto plain = [](const Tensor& g) { return g; };

  Tensor velocity = zeros({2}, DType::f64);
  const auto momentum = [&](const Tensor& g) { return velocity = 0.8 * velocity + g; };

  Tensor average = zeros({2}, DType::f64), square = zeros({2}, DType::f64);
  int steps = 0;
  const auto adam = [&](const Tensor& g) {
    ++steps;
    average = 0.8 * average + 0.2 * g;
    square = 0.999 * square + 0.001 * g * g;
    return average / (1 - std::pow(0.8, steps)) / (sqrt(square / (1 - std::pow(0.999, steps))) + 1e-8);
  };

  plots::Chart chart{.x_label = "x", .y_label = "y"};
  chart.curves = {
      descend<nn::SGD>("SGD", nn::SGDOptions{.learning_rate = 0.035}, plain),
      descend<nn::SGD>("momentum", nn::SGDOptions{.learning_rate = 0.015, .momentum = 0.8}, momentum),
      descend<nn::AdamW>("Adam", nn::AdamWOptions{.learning_rate = 0.5, .beta1 = 0.8, .weight_decay = 0}, adam)};
  chart.points = {{"the lowest point", {0}, {0}}};
  save_svg("10_optimizers.svg", chart);
}
