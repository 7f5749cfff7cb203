// How large first weights should be, and what a norm forgives.

#include <lacuna/lacuna.h>

#include <cmath>
#include <iostream>

using namespace lacuna;

namespace {

// Reports on 12 layers whose weights have this typical size, and returns the typical size of each layer's output.
plots::Series examine(const std::string& name, double size, bool has_norms) {
  manual_seed(0);
  TensorMap weights;
  plots::Series sizes{name};
  Tensor h = randn({32, 64}, DType::f64);
  for (int layer = 0; layer < 12; ++layer) {
    const Tensor weight = (size * randn({64, 64}, DType::f64)).requires_grad(true);
    weights["layer" + std::to_string(layer)] = weight;
    h = relu(linear(h, weight));
    if (has_norms) h = rms_norm(h);
    sizes.y.push_back(sqrt(mean(h * h)).item<double>());
  }
  const HealthReport report = health_report(cross_entropy(h, randint(0, 64, {32})), weights);
  std::cout << name << ": " << report.verdict << '\n';
  if (name == "large") save_svg("11_initialisation_health.svg", report);
  return sizes;
}

}  // namespace

int main() {
  plots::Chart chart{.x_label = "layer", .y_label = "size of its output", .log_y = true};
  chart.curves.push_back(examine("small", 0.01, false));
  chart.curves.push_back(examine("large", 1, false));
  chart.curves.push_back(examine("Kaiming", std::sqrt(2.0 / 64), false));
  chart.curves.push_back(examine("large, with norms", 1, true));
  save_svg("11_initialisation.svg", chart);
}
