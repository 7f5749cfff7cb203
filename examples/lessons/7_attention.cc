// Attention as sddmm, softmax and spmm, and why their gradients are each other.

#include <lacuna/lacuna.h>

#include <iostream>

using namespace lacuna;

int main() {
  const Pattern pattern = patterns::causal(6) & patterns::window(6, 2);
  std::cout << to_text(pattern) << '\n';

  const auto learnable = [] { return randn({6, 4}, DType::f64).requires_grad(true); };
  const Tensor q = learnable(), k = learnable(), v = learnable();
  const CsrTensor scores = sddmm(q, k, pattern);
  const CsrTensor weights = softmax(scores / 2);
  const Tensor out = spmm(weights, v);
  std::cout << "the same as attention(): " << allclose(out, attention(q, k, v, pattern)) << '\n';

  const Tensor out_grad = randn_like(out);
  Tape tape(out);
  tape.rewind(out_grad);
  while (tape.step()) continue;
  const CsrTensor scores_grad = scores.with_values(tape.grad(scores.values()));

  std::cout << "weights: " << allclose(tape.grad(weights.values()), sddmm(out_grad, v, pattern).values()) << '\n';
  std::cout << "v: " << allclose(tape.grad(v), spmm(transpose(weights), out_grad)) << '\n';
  std::cout << "q: " << allclose(tape.grad(q), spmm(scores_grad, k)) << '\n';
  std::cout << "k: " << allclose(tape.grad(k), spmm(transpose(scores_grad), q)) << "\n\n";

  std::cout << "token 4 depends on tokens";
  for (int token = 0; token < 6; ++token) {
    if (flows_to(out, v, {.from = 4, .to = token})) std::cout << ' ' << token;
  }
  std::cout << '\n';
}
