// Broadcasting forward is summing backward.

#include <lacuna/lacuna.h>

#include <iostream>

using namespace lacuna;

int main() {
  const KeepValues keep;
  const Tensor row = tensor({10.0, 20.0, 30.0}).requires_grad(true);
  const Tensor column = tensor({1.0, 2.0}, {2, 1}).requires_grad(true);
  const Tensor y = row + column;
  std::cout << "y\n" << y << "\n\n";

  std::cout << "the Jacobian in row\n" << reshape(jacobian(y, row), {6, 3}) << "\n\n";

  const Tensor upstream = tensor({1.0, 2.0, 3.0, 4.0, 5.0, 6.0}, {2, 3});
  save_svg("3_broadcasting.svg", Tape(y, {{"row", row}, {"column", column}, {"y", y}}), {.seed = upstream});
  backward(y, {.seed = upstream});
  std::cout << "row.grad()\n" << row.grad() << "\ncolumn.grad()\n" << column.grad() << '\n';
}
