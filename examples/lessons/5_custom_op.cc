// An op of your own, and its test.

#include <lacuna/lacuna.h>

#include <iostream>

using namespace lacuna;

namespace {

// The length of the vector (a, b).
Tensor length(const Tensor& a, const Tensor& b) {
  const Tensor out = sqrt(pow(detach(a), 2) + pow(detach(b), 2));
  return record("length", out, {a, b}, {a, b, out}, [](const RuleContext& c) {
    const Tensor share = c.grad / c.saved[2];
    return std::vector{share * c.saved[0], share * c.saved[1]};
  });
}

// The same, with a slip in the rule.
Tensor faulty_length(const Tensor& a, const Tensor& b) {
  const Tensor out = detach(length(a, b));
  return record("length", out, {a, b}, {a, b, out}, [](const RuleContext& c) {
    const Tensor share = c.grad / c.saved[2];
    return std::vector{share * c.saved[0], share * c.saved[0]};
  });
}

}  // namespace

int main() {
  const KeepValues keep;
  const Tensor a = tensor(3.0).requires_grad(true), b = tensor(4.0).requires_grad(true);
  save_svg("5_custom_op.svg", Tape(length(a, b), {{"a", a}, {"b", b}}));

  const std::tuple inputs(a, b);
  std::cout << gradcheck(length, inputs, {.second_order = true}) << '\n';
  std::cout << gradcheck(faulty_length, inputs) << '\n';
  std::cout << gradcheck(relu, std::tuple(tensor({-1.0, 0.0, 1.0}))) << '\n';
}
