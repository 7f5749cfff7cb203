// A scalar and the tape.

#include <lacuna/lacuna.h>

#include <iostream>

using namespace lacuna;

int main() {
  const Tensor x = tensor(3.0).requires_grad(true);
  const Tensor square = x * x;
  const Tensor y = 5 * square + 1;
  std::cout << "y = " << y.item<double>() << "\n\n";

  Tape tape(y, {{"x", x}, {"square", square}, {"y", y}});
  std::cout << tape << '\n';

  while (const auto step = tape.step()) {
    std::cout << tape[step->entry].name << " receives " << step->received[0].item<double>() << " and passes on";
    for (const Tensor& gradient : step->passed) std::cout << ' ' << gradient.item<double>();
    std::cout << '\n';
  }

  backward(y);
  std::cout << "\ndy/dx = " << x.grad().item<double>() << '\n';
}
