// On the CPU, attention that reads few of its 16-bit keys widens only those.

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

constexpr int64_t kKeys = 4000;

Tensor wide(const Tensor& x) { return to(x, DType::f64); }

TEST(FewKeys, GiveWhatFloat64DoesWithEveryOption) {
  const Pattern recent = patterns::rectangular::window(3, kKeys, 40), scattered = patterns::random(3, kKeys, 0.02);
  for (const DType dtype : {DType::bf16, DType::f16}) {
    // Grouped heads, widths that need padding, and values whose rows are not contiguous.
    const Tensor q = randn({2, 4, 3, 24}, dtype).requires_grad(true),
                 k = randn({2, 2, kKeys, 24}, dtype).requires_grad(true),
                 v = transpose(randn({2, 2, 5, kKeys}, dtype), -2, -1), upstream = randn({2, 4, 3, 5}, dtype);
    const Tensor mask = rand({kKeys}) < 0.8, bias = randn({3, kKeys}), slopes = rand({4}) / 1000;
    for (const Pattern& pattern : {recent, recent | scattered}) {
      const auto attend = [&](const Tensor& queries, const Tensor& keys, const Tensor& values) {
        const DType tables = queries.dtype() == DType::f64 ? DType::f64 : DType::f32;
        AttentionOptions options;
        options.mask = mask, options.bias = to(bias, tables), options.alibi_slopes = to(slopes, tables);
        options.dropout = 0.25;
        manual_seed(3);
        return attention(queries, keys, values, pattern, options);
      };
      const Tensor found = attend(q, k, v), expected = to(attend(wide(q), wide(k), wide(v)), dtype);
      EXPECT_CLOSE(found, expected);
      const Tensors gradients = grad(found, {q, k}, {.seed = upstream}),
                    exact = grad(expected, {q, k}, {.seed = upstream});
      for (const int i : {0, 1}) EXPECT_CLOSE(gradients[i], exact[i]);
    }
  }
}

TEST(FewKeys, TakeNoMemoryForTheOthers) {
  const Tensor q = randn({1, 64}, DType::bf16), k = randn({kKeys, 64}, DType::bf16);
  const auto expect_small = [&](const auto& pairs) {
    const int64_t before = memory_stats().requested;
    const Tensor out = attention(q, k, k, pairs);
    EXPECT_LT(memory_stats().requested - before, k.numel() / 4);
    EXPECT_CLOSE(out, to(attention(wide(q), wide(k), wide(k), pairs), DType::bf16));
  };
  expect_small(patterns::rectangular::window(1, kKeys, 255));
  expect_small(Selection::blocks(tensor({{3, 90, 17}}), {.block_size = 32, .queries = 1}));
}

}  // namespace
}  // namespace lacuna::test
