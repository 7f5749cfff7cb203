#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(MixedPatterns);
LACUNA_DEVICE_SUITE(Repeatable);

Tensors results_of(const std::function<Tensor(const Tensors&)>& op, Tensors inputs, const Tensor& upstream,
                   DType dtype) {
  for (Tensor& x : inputs) x = detach(to(x, dtype)).requires_grad(true);
  const Tensor out = op(inputs);
  Tensors found = grad(out, inputs, {.seed = to(upstream, dtype)});
  found.push_back(detach(out));
  return found;
}

TEST_P(MixedPatterns, TheTwoPartsMakeOneSoftmax) {
  // Some rows have entries in one part alone, and some in neither.
  const Pattern pattern = patterns::from_predicate(600, 2000, [](int64_t i, int64_t j) {
    return (i < 400 && j < 128) || (i >= 200 && i < 590 && (i * 7919 + j * j) % 499 == 0);
  });
  const auto draw = [&](const Shape& shape) { return randn(shape, {DType::f16, device()}); };
  const Tensors inputs{draw({2, 600, 24}), draw({1, 2000, 24}), draw({1, 2000, 16}), draw({2000})};
  const Tensor upstream = draw({2, 600, 16});
  for (const bool has_extras : {false, true}) {
    const auto with = [&](AttentionKernel kernel) {
      return [=](const Tensors& x) {
        manual_seed(2);
        return attention(x[0], x[1], x[2], pattern,
                         {.bias = has_extras ? x[3] : Tensor(), .dropout = has_extras ? 0.2 : 0, .kernel = kernel});
      };
    };
    const Tensors expected = results_of(with(AttentionKernel::rows), inputs, upstream, DType::f64);
    const Tensors found =
        results_of(with(AttentionKernel::mixed), inputs, upstream, device().is_cuda() ? DType::f16 : DType::f32);
    for (std::size_t i = 0; i < found.size(); ++i) EXPECT_CLOSE(found[i], expected[i]) << "result " << i;
  }
}

TEST_P(MixedPatterns, ARowMaskedByAFiniteBiasIsAPlainSoftmax) {
  const Pattern pattern =
      patterns::from_predicate(64, 640, [](int64_t i, int64_t j) { return j < 63 || (i == 0 && j == 600); });
  const TensorOptions options(DType::bf16, device());
  const Tensor v = ones({640, 8}, options).requires_grad(true);
  const Tensor out = attention(zeros({64, 8}, options), zeros({640, 8}, options), v, pattern,
                               {.bias = full({640}, -1e9, device()), .kernel = AttentionKernel::mixed});
  EXPECT_CLOSE(out, ones({64, 8}));
  EXPECT_CLOSE(select(grad(sum(out), {v})[0], 0, 600) * 64, ones({8}));
}

TEST_P(MixedPatterns, AreChosenForAWindowWithScatteredEntries) {
  const Tensor x = empty({4096, 64}, {DType::bf16, device()});
  const Pattern window = patterns::window(4096, 256), scattered = patterns::random(4096, 4096, 0.001);
  EXPECT_EQ(attention_kernel(x, x, x, window | scattered), AttentionKernel::mixed);
  EXPECT_NE(attention_kernel(x, x, x, window), AttentionKernel::mixed);
  EXPECT_EQ(attention_kernel(x, x, x, scattered), AttentionKernel::rows);
}

/// In deterministic mode each run has the same bits, and they agree with the usual mode.
void expect_repeatable(const std::function<Tensor(const Tensors&)>& op, const Tensors& inputs, DType dtype) {
  const Tensor upstream = randn_like(op(inputs));
  const Tensors usual = results_of(op, inputs, upstream, dtype);
  set_deterministic(true);
  const Tensors first = results_of(op, inputs, upstream, dtype), second = results_of(op, inputs, upstream, dtype);
  set_deterministic(false);
  for (std::size_t i = 0; i < first.size(); ++i) {
    EXPECT_TRUE(equal(first[i], second[i])) << "result " << i;
    EXPECT_CLOSE(first[i], usual[i]) << "result " << i;
  }
}

TEST_P(Repeatable, BiasGradientsThatHeadsShare) {
  const Tensor x = randn({2, 9, 70, 3, 16}, device());
  for (const DType dtype : {DType::f16, DType::f32}) {
    expect_repeatable([](const Tensors& in) { return evoformer_attention(in[0], in[0], in[0], {in[1], in[2]}); },
                      {x, randn({2, 9, 1, 1, 70}, device()), randn({2, 1, 3, 70, 70}, device())}, dtype);
    expect_repeatable([](const Tensors& in) { return evoformer_attention(in[0], in[0], in[0], {.pair = in[1]}); },
                      {randn({1, 70, 130, 8, 8}, device()), randn({1, 1, 8, 130, 130}, device())}, dtype);
  }
}

TEST_P(Repeatable, BiasGradientsTooLargeToCopyForEveryHead) {
  const Pattern pattern = patterns::window(2100, 40);
  expect_repeatable([&](const Tensors& in) { return attention(in[0], in[0], in[0], pattern, {.bias = in[1]}); },
                    {randn({7, 2100, 8}, device()), randn({2100, 2100}, device())}, DType::f16);
}

TEST_P(Repeatable, QuadTree) {
  const Tensor index = randint(0, 9, {2, 30, 5, 3}, {DType::i64, device()});
  for (const int64_t width : {8, 5}) {
    expect_repeatable([&](const Tensors& in) { return quadtree_scores(in[0], in[1], index); },
                      {randn({2, 30, 4, 3, width}, device()), randn({2, 11, 3, width}, device())}, DType::f32);
    const auto draw = [&] { return randn({2, 8, 12, 2, width}, device()); };
    expect_repeatable(
        [](const Tensors& in) {
          return quadtree_attention_b(quadtree_pyramid(in[0], in[1], in[2], 2), {3}, constant({0, 1}),
                                      {.position_biases = {in[3], in[3]}});
        },
        {draw(), draw(), draw(), randn({2, 3, 5}, device())}, DType::f32);
  }
}

TEST_P(Repeatable, Scatters) {
  const Tensor rows = randint(0, 7, {3000}, {DType::i64, device()}),
               places = randint(0, 5, {3, 400, 2}, {DType::i64, device()});
  expect_repeatable([&](const Tensors& in) { return index_select(in[0], 1, rows); }, {randn({2, 9, 5}, device())},
                    DType::f32);
  expect_repeatable([&](const Tensors& in) { return index_select_cat(in, {rows, rows}); },
                    {randn({8, 3}, device()), randn({7, 2}, device())}, DType::f32);
  expect_repeatable([&](const Tensors& in) { return gather(in[0], 1, places); }, {randn({3, 6, 2}, device())},
                    DType::f32);
}

}  // namespace
}  // namespace lacuna::test
