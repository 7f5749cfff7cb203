// A scalar and the tape.

#include <lacuna/lacuna.h>

#include <iostream>

using namespace lacuna;

int main() {
  const KeepValues keep;
  const Tensor x = tensor(3.0).requires_grad(true);
  const Tensor a = tensor(-5.0), b = tensor(1.0);
  const Tensor square = x * x;
  const Tensor y = a * square + b;
  std::cout << "y = " << y.item<double>() << "\n\n";

  Tape tape(y, {{"x", x}, {"a", a}, {"b", b}, {"square", square}, {"y", y}});
  std::cout << tape << '\n';
  save_svg("1_tape.svg", tape);
  save_html("1_tape.html", tape);

  while (const auto step = tape.step()) {
    std::cout << tape[step->entry].name << " receives " << step->received[0].item<double>() << " and passes on";
    for (const Tensor& gradient : step->passed) {
      if (gradient.defined()) std::cout << ' ' << gradient.item<double>();
    }
    std::cout << '\n';
  }

  backward(y);
  std::cout << "\ndy/dx = " << x.grad().item<double>() << '\n';
}
