#include <cstdlib>

#include "tests/distributed/ranks.h"

namespace lacuna::test {
namespace {

using distributed::Balance;
using distributed::SplitPattern;

LACUNA_DEVICE_SUITE(SplitAttention);

/// Even by rows, even by entries, and two lopsided ones that leave ranks empty.
std::vector<SplitPattern> splits_of(const Pattern& pattern) {
  const int64_t rows = pattern.shape()[-2];
  std::vector<int64_t> at_the_ends(world().size()), on_one(world().size());
  at_the_ends.front() += 1;
  at_the_ends.back() += rows - 1;
  on_one[world().size() / 2] = rows;
  return {{pattern, world()},
          {pattern, world(), Balance::entries},
          {pattern, world(), at_the_ends},
          {pattern, world(), on_one}};
}

/// Against one process in float64. The options' tables are given whole.
void expect_as_one_process(const Pattern& pattern, TensorOptions kind, const AttentionOptions& options = {}) {
  const int64_t rows = pattern.shape()[-2], keys = pattern.shape()[-1];
  const auto random = [&](const Shape& shape) { return leaf(to(randn(shape), kind.dtype), DType::f64); };
  const Tensor q = random({2, 4, rows, 8}), k = random({2, 2, keys, 8}), v = random({2, 2, keys, 6});
  const Tensor expected = attention(q, k, v, pattern, options), upstream = detach(random(expected.shape()));
  if (options.relative_bias.defined()) options.relative_bias.zero_grad();
  backward(expected, {.seed = upstream});

  for (const SplitPattern& split : splits_of(pattern)) {
    SCOPED_TRACE(printed(pattern.shape(), ", rows ", split.rows().begin, " to ", split.rows().end));
    AttentionOptions own = options;
    if (own.bias.defined()) own.bias = to(part(own.bias, -2, split.rows()), kind);
    if (own.mask.defined()) own.mask = to(own.mask, kind.device);
    if (own.alibi_slopes.defined()) own.alibi_slopes = to(own.alibi_slopes, kind);
    if (own.relative_bias.defined()) own.relative_bias = leaf(own.relative_bias, kind);
    if (own.entry_bias.defined()) {
      const std::vector<int64_t> offsets = pattern.row_offsets().to_vector<int64_t>();
      own.entry_bias = to(slice(own.entry_bias, -1, offsets[split.rows().begin], offsets[split.rows().end]), kind);
    }
    const Tensor own_q = leaf(part(q, -2, split.rows()), kind), own_k = leaf(part(k, -2, split.keys()), kind),
                 own_v = leaf(part(v, -2, split.keys()), kind);
    const Tensor out = attention(own_q, own_k, own_v, split, own);
    backward(out, {.seed = to(part(upstream, -2, split.rows()), kind)});
    EXPECT_CLOSE(all_gather(out, world(), -2), expected);
    EXPECT_CLOSE(all_gather(own_q.grad(), world(), -2), q.grad());
    EXPECT_CLOSE(all_gather(own_k.grad(), world(), -2), k.grad());
    EXPECT_CLOSE(all_gather(own_v.grad(), world(), -2), v.grad());
    if (own.relative_bias.defined()) {
      EXPECT_CLOSE(all_reduce(own.relative_bias.grad(), world()), options.relative_bias.grad());
    }
  }
}

TEST_P(SplitAttention, MatchesOneProcess) {
  constexpr int64_t kLength = 53;
  const Pattern window = patterns::window(kLength, 3), causal = patterns::causal(kLength);
  for (const Pattern& pattern :
       {window, causal, causal & patterns::documents({5, 30, 1, 17}), window | patterns::global(kLength, {0, 31}),
        patterns::dilated(3 * kLength, 9, 7), patterns::dilated(kLength, 2, 20) | window,
        patterns::random(kLength, kLength, 0.03), patterns::rectangular::window(19, kLength, 4), patterns::causal(2),
        ~patterns::full(5, 5), unsqueeze(patterns::alibi(4, kLength, 1), 0)}) {
    expect_as_one_process(pattern, {DType::f64, device()});
  }
  for (const DType dtype : {DType::f32, DType::f16})
    expect_as_one_process(patterns::causal(200) & patterns::window(200, 70), {dtype, device()});
}

TEST_P(SplitAttention, OptionsKeepTheWholePatternsPositions) {
  const Pattern window = patterns::window(40, 3);
  const TensorOptions kind(DType::f64, device());
  for (const Pattern& pattern : {window, window | patterns::global(40, {2}), patterns::rectangular::causal(11, 40)}) {
    const Tensor bias = randn({1, 4, pattern.shape()[0], 40}, DType::f64), mask = rand({2, 1, 1, 40}) < 0.7;
    expect_as_one_process(
        pattern, kind,
        {.bias = bias, .entry_bias = randn({1, 4, pattern.nnz()}, DType::f64), .mask = mask, .softcap = 2});
    expect_as_one_process(pattern, kind, {.bias = bias, .alibi_slopes = patterns::alibi_slopes(4)});
    expect_as_one_process(pattern, kind, {.relative_bias = leaf(randn({4, 9}), DType::f64), .query_offset = 2});
  }
}

TEST_P(SplitAttention, MatchesOnCora) {
  const char* shared = std::getenv("LACUNA_SHARED");
  if (shared == nullptr) GTEST_SKIP() << "LACUNA_SHARED is not set";
  const Pattern cora = load_matrix_market(std::filesystem::path(shared) / "data/graphs/cora/adjacency.mtx").pattern();
  ASSERT_EQ(cora.shape(), Shape(2708, 2708));
  expect_as_one_process(patterns::with_self_loops(cora), {DType::f64, device()});
}

TEST_P(SplitAttention, CanBeRecomputed) {
  const Pattern pattern = patterns::window(20, 3);
  const Tensor x = leaf(randn({2, 20, 4}), DType::f64), upstream = randn_like(x);
  backward(attention(x, x, x, pattern), {.seed = upstream});
  for (const SplitPattern& split : splits_of(pattern)) {
    const Tensor own = leaf(part(x, 1, split.rows()), {DType::f64, device()});
    const Tensor out = checkpoint([&](const Tensors& in) { return attention(in[0], in[0], in[0], split); }, {own});
    backward(out, {.seed = to(part(upstream, 1, split.rows()), device())});
    EXPECT_CLOSE(own.grad(), part(x.grad(), 1, split.rows()));
  }
}

TEST(SplitPatterns, AWindowMovesOnlyItsHaloAtAnyLength) {
  constexpr int64_t kRadius = 16, kHeads = 2, kWidth = 8;
  const int64_t neighbours = (world().rank() > 0 ? 1 : 0) + (world().rank() < world().size() - 1 ? 1 : 0);
  for (const int64_t length : {256, 4096, 65536}) {
    const SplitPattern split(patterns::window(length, kRadius), world());
    const Tensor x = randn({kHeads, split.rows().size(), kWidth}).requires_grad(true);
    const int64_t before = world().bytes_received();
    backward(sum(attention(x, x, x, split)));
    // Keys and values, and the gradients of both, in float32.
    EXPECT_EQ(world().bytes_received() - before, 4 * neighbours * kRadius * kHeads * kWidth * 4) << length;
  }
}

TEST(SplitPatterns, FetchJustTheKeysThatTheRowsName) {
  const Pattern graph = patterns::random(90, 90, 0.02) | (patterns::dilated(90, 2, 31) & patterns::causal(90));
  const SplitPattern split(graph, world());
  const Tensor own_rows = part(to_dense(graph), 0, split.rows()), is_needed = any(own_rows, 0);
  fill_(part(is_needed, 0, split.keys()), 1);
  const std::vector<int64_t> needed = nonzero(is_needed).to_vector<int64_t>();
  EXPECT_EQ(split.columns().to_vector<int64_t>(), needed);
  EXPECT_EQ(split.fetch(arange(split.keys().begin, split.keys().end), 0).to_vector<int64_t>(), needed);
  EXPECT_TRUE(equal(split.local(), Pattern::from_dense(index_select(own_rows, 1, split.columns()))));
}

TEST(SplitPatterns, BalanceTheEntriesOfALongCausalMask) {
  constexpr int64_t kLength = 200'000;  // A list of its entries would take 80 GB.
  const Pattern causal = patterns::causal(kLength);
  const SplitPattern split(causal, world(), Balance::entries);
  EXPECT_LE(std::abs(split.local().nnz() - causal.nnz() / world().size()), kLength);
}

TEST(SplitPatterns, RefuseWhatDoesNotFit) {
  const Pattern pattern = patterns::window(24, 2);
  const SplitPattern split(pattern, world());
  const Tensor own = ones({split.rows().size(), 4}), wrong = ones({25, 4});
  EXPECT_REFUSED(SplitPattern(pattern, world(), std::vector<int64_t>(world().size(), 5)), "must divide the 24 rows");
  EXPECT_REFUSED(attention(wrong, own, own, split), "rows, but q has shape [25, 4]");
  EXPECT_REFUSED(attention(own, wrong, own, split), "keys, but the tensor has shape [25, 4]");
  EXPECT_REFUSED(attention(own, own, own, split, {.bias = ones({7})}), "needs all 24 columns");
  if (world().size() == 1) return;
  const Pattern causal = patterns::causal(24);
  EXPECT_REFUSED(SplitPattern(world().rank() == 0 ? causal : transpose(causal), world()), "the ranks disagree");
  const SplitPattern other(causal, world());
  EXPECT_REFUSED((world().rank() == 0 ? split : other).fetch(own), "the ranks disagree");
}

}  // namespace
}  // namespace lacuna::test
