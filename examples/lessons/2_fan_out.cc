// Fan-out and accumulation.

#include <lacuna/lacuna.h>

#include <iostream>

using namespace lacuna;

int main() {
  const KeepValues keep;
  const Tensor x = tensor(2.0).requires_grad(true);
  const Tensor h = tensor(3.0) * x;
  const Tensor first = tensor(10.0) * h;
  const Tensor second = h * h;
  const Tensor y = first + second;

  Tape tape(y, {{"x", x}, {"h", h}, {"first", first}, {"second", second}, {"y", y}});
  save_svg("2_fan_out.svg", tape);
  const auto so_far = [&](const Tensor& t) { return tape.grad(t).defined() ? tape.grad(t).item<double>() : 0; };
  while (const auto step = tape.step()) {
    std::cout << "after " << tape[step->entry].name << ": h has " << so_far(h) << ", x has " << so_far(x) << '\n';
  }

  std::cout << '\n';
  for (int pass = 1; pass <= 3; ++pass) {
    if (pass == 3) x.zero_grad();
    backward(y, {.retain_graph = true});
    std::cout << "pass " << pass << ": x.grad() is " << x.grad().item<double>() << '\n';
  }
}
