// Why fusing saves memory.

#include <lacuna/lacuna.h>

#include <iostream>

using namespace lacuna;

namespace {

// The memory that a result and its tape hold, beyond the inputs.
std::int64_t kibibytes(const std::function<Tensor()>& forward) {
  forward();  // The first call also makes the pattern's plans.
  const std::int64_t before = memory_stats().allocated;
  const Tensor out = forward();
  return (memory_stats().allocated - before) / 1024;
}

}  // namespace

int main() {
  const auto learnable = [] { return randn({1024, 16}).requires_grad(true); };
  const Tensor q = learnable(), k = learnable(), v = learnable();
  for (const int radius : {16, 64, 256}) {
    const Pattern pattern = patterns::window(1024, radius);
    const auto dense = [&] { return matmul(softmax(masked_fill(linear(q, k) / 4, ~to_dense(pattern), -1e9)), v); };
    const auto steps = [&] { return spmm(softmax(sddmm(q, k, pattern) / 4), v); };
    const auto fused = [&] { return attention(q, k, v, pattern); };
    std::cout << pattern.nnz() << " entries: dense " << kibibytes(dense) << " KiB, in steps " << kibibytes(steps)
              << " KiB, fused " << kibibytes(fused) << " KiB\n";
  }

  const Pattern pattern = patterns::window(1024, 256);
  save_svg("8_fusing.svg", pattern, {.most_cells = 32});
  const auto steps = [&](const auto& in) { return spmm(softmax(sddmm(in[0], in[1], pattern) / 4), in[2]); };
  std::cout << "\nin steps, under checkpoint(): " << kibibytes([&] { return checkpoint(steps, {q, k, v}); })
            << " KiB\n";
}
