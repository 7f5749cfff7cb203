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
  const CsrTensor scaled = scores / 2;
  const CsrTensor weights = softmax(scaled);
  const Tensor out = spmm(weights, v);
  std::cout << "the same as attention(): " << allclose(out, attention(q, k, v, pattern)) << '\n';
  save_svg("7_attention.svg", weights);

  const Tensor out_grad = randn_like(out);
  Tape tape(out);
  tape.rewind(out_grad);
  while (tape.step()) continue;

  const CsrTensor weights_grad = sddmm(out_grad, v, pattern);
  const Tensor row_means = spmm(weights * weights_grad, ones({6, 1}, DType::f64));
  const Tensor centred = weights_grad.values() - index_select(flatten(row_means), 0, pattern.rows());
  const CsrTensor scores_grad = weights * weights.with_values(centred) / 2;

  std::cout << "weights: " << allclose(tape.grad(weights.values()), weights_grad.values()) << '\n';
  std::cout << "scores: " << allclose(tape.grad(scores.values()), scores_grad.values()) << '\n';
  std::cout << "v: " << allclose(tape.grad(v), spmm(transpose(weights), out_grad)) << '\n';
  std::cout << "q: " << allclose(tape.grad(q), spmm(scores_grad, k)) << '\n';
  std::cout << "k: " << allclose(tape.grad(k), spmm(transpose(scores_grad), q)) << "\n\n";

  const auto layer = [&](const Tensor& x) { return attention(x, x, x, pattern); };
  std::cout << "two layers see " << to_text(dependencies([&](const Tensor& x) { return layer(layer(x)); }, v));
}
