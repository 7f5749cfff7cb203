#include <cstdlib>
#include <thread>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;

testing::AssertionResult follows(const Pattern& pattern, int64_t n, const std::function<bool(int64_t, int64_t)>& rule) {
  std::vector<bool> expected(n * n);
  for (int64_t at = 0; at < n * n; ++at) expected[at] = rule(at / n, at % n);
  if (pattern.shape() == Shape(n, n) && to_dense(pattern).to_vector<bool>() == expected)
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << printed(to_dense(pattern));
}

TEST(Patterns, BuildersFollowTheirRules) {
  for (const int64_t n : {0, 1, 9}) {
    EXPECT_TRUE(follows(patterns::full(n, n), n, [](int64_t /*i*/, int64_t /*j*/) { return true; }));
    EXPECT_TRUE(follows(patterns::causal(n), n, [](int64_t i, int64_t j) { return j <= i; }));
    for (const int64_t radius : {int64_t{0}, int64_t{2}, INT64_MAX}) {
      EXPECT_TRUE(
          follows(patterns::window(n, radius), n, [&](int64_t i, int64_t j) { return std::abs(i - j) <= radius; }));
      EXPECT_TRUE(follows(patterns::dilated(n, radius, 3), n,
                          [&](int64_t i, int64_t j) { return (i - j) % 3 == 0 && std::abs(i - j) / 3 <= radius; }));
    }
  }
  EXPECT_TRUE(
      follows(patterns::global(6, {4, 0, 4}), 6, [](int64_t i, int64_t j) { return i % 4 == 0 || j % 4 == 0; }));
  EXPECT_TRUE(
      follows(patterns::documents({0, 2, 0, 3, 0}), 5, [](int64_t i, int64_t j) { return (i < 2) == (j < 2); }));
  EXPECT_TRUE(equal(patterns::block_diagonal({patterns::causal(2), patterns::causal(3)}),
                    patterns::documents({2, 3}) & patterns::causal(5)));
}

constexpr int64_t kSize = 41;

int64_t below(int64_t limit) { return randint(0, limit, {}).item<int64_t>(); }

Pattern random_pattern() {
  switch (below(6)) {
    case 0: return patterns::causal(kSize);
    case 1: return patterns::dilated(kSize, below(12), 1 + below(6));
    case 2: return patterns::dilated(kSize, kSize, 2 + below(20));
    case 3: return patterns::global(kSize, {below(kSize), below(kSize)});
    case 4: return Pattern::from_coo(randint(0, kSize, {60}), randint(0, kSize, {60}), {kSize, kSize});
    default: return ~patterns::dilated(kSize, below(30), 1 + below(4));
  }
}

TEST(Patterns, AlgebraAgreesWithDenseMasks) {
  for (int trial = 0; trial < 150; ++trial) {
    SCOPED_TRACE(trial);
    Pattern pattern = random_pattern();
    Tensor mask = to_dense(pattern);
    for (int step = 0; step < 3; ++step) {
      const Pattern other = random_pattern();
      const bool unites = below(2) == 0;
      pattern = unites ? pattern | other : pattern & other;
      mask = unites ? mask | to_dense(other) : mask & to_dense(other);
      ASSERT_TRUE(equal(to_dense(pattern), mask));
      ASSERT_EQ(pattern.nnz(), sum(mask).item<int64_t>());
      ASSERT_TRUE(equal(to_dense(~pattern), ~mask));
      ASSERT_TRUE(equal(to_dense(transpose(pattern)), transpose(mask, 0, 1)));
    }
    ASSERT_TRUE(equal(to_dense(transpose(slice(slice(pattern, 0, 5, -3), 1, 7, 30))),
                      transpose(slice(slice(mask, 0, 5, -3), 1, 7, 30), 0, 1)));
    ASSERT_TRUE(equal(Pattern::from_csr(pattern.row_offsets(), pattern.columns(), pattern.shape()), pattern));
    const Tensor tiles = any(reshape(pad(mask, {0, 1, 0, 1}), {7, 6, 7, 6}), {1, 3});
    ASSERT_TRUE(equal(to_dense(BlockPattern(pattern, 6).layout()), tiles));
  }
}

LACUNA_DEVICE_SUITE(PatternsOnDevice);

TEST_P(PatternsOnDevice, EveryKernelWalksJustTheEntries) {
  const TensorOptions options(DType::f16, device());
  const Tensor zero = zeros({kSize, 1}, options), identity = eye(kSize, options);
  for (int trial = 0; trial < 25; ++trial) {
    const Pattern pattern = random_pattern() | (random_pattern() & random_pattern());
    const Tensor mask = to(to_dense(pattern), device());
    for (const AttentionKernel kernel : kAttentionKernels) {
      const Tensor v = detach(identity).requires_grad(true),
                   weights = attention(zero, zero, v, pattern, {.kernel = runnable(kernel, zero)});
      ASSERT_TRUE(equal(weights > 0, mask)) << trial << " " << kernel;
      ASSERT_TRUE(equal(grad(weights, {v}, {.seed = identity})[0] > 0, transpose(mask, 0, 1)))
          << trial << " " << kernel;
    }
  }
}

TEST_P(PatternsOnDevice, CoordinatesAreSortedAndMerged) {
  const Pattern pattern = Pattern::from_coo(indices({2, 0, 0, 0}), indices({0, 2, 1, 2}), {3, 4});
  EXPECT_EQ(pattern.device(), device());
  EXPECT_THAT(pattern.rows().to_vector<int>(), ElementsAre(0, 0, 2));
  EXPECT_THAT(pattern.columns().to_vector<int>(), ElementsAre(1, 2, 0));
  EXPECT_THAT(pattern.row_offsets().to_vector<int>(), ElementsAre(0, 2, 2, 3));
  EXPECT_THAT(pattern.find(indices({2, 0, 1}), indices({0, 2, 1})).to_vector<int>(), ElementsAre(2, 1, -1));
  EXPECT_THAT(transpose(pattern).columns().to_vector<int>(), ElementsAre(2, 0, 0));
  EXPECT_EQ(printed(pattern), "Pattern [3, 4] with 3 entries");
}

TEST_P(PatternsOnDevice, CopiesItsIndices) {
  const Tensor columns = to(indices({0, 1}), DType::i32);
  const Pattern pattern = Pattern::from_csr(indices({0, 1, 2}), columns, {2, 2});
  fill_(columns, 0);
  fill_(pattern.columns(), 0);
  EXPECT_TRUE(equal(pattern, patterns::window(2, 0)));
}

TEST(Patterns, LeadingDimensionsBroadcastAndSlice) {
  const Tensor a = rand({2, 1, 5, 6}) < 0.5, b = rand({3, 5, 6}) < 0.5;
  const Pattern both = Pattern::from_dense(a) & Pattern::from_dense(b);
  EXPECT_TRUE(equal(to_dense(both), a & b));
  EXPECT_TRUE(equal(to_dense(slice(both, 1, 1, 3)), slice(a & b, 1, 1, 3)));
  EXPECT_TRUE(equal(to_dense(transpose(both)), transpose(a & b, 2, 3)));
  EXPECT_TRUE(equal(to_dense(patterns::stack({both, ~both})), stack({a & b, ~(a & b)})));
  EXPECT_TRUE(equal(to_dense(expand(unsqueeze(both, 0), {4, 2, 3, 5, 6})), expand(a & b, {4, 2, 3, 5, 6})));
}

TEST(Patterns, ACropEqualsAFreshPattern) {
  EXPECT_TRUE(equal(slice(slice(patterns::causal(8), 0, 0, 4), 1, 0, 4), patterns::causal(4)));
}

TEST(Patterns, KeepTheirShapeWithoutEntries) {
  const Pattern pattern = Pattern::from_coo(zeros({0}, DType::i64), zeros({0}, DType::i64), {3, 5});
  EXPECT_EQ(transpose(pattern).shape(), Shape(5, 3));
  EXPECT_EQ((~pattern).nnz(), 15);
}

TEST(Patterns, ALayoutBecomesFullTiles) {
  const BlockPattern blocks = BlockPattern::from_layout(tensor({0, 1, 1, 0}, {2, 2}), 3);
  EXPECT_TRUE(follows(blocks.pattern(), 6, [](int64_t i, int64_t j) { return i / 3 != j / 3; }));
  EXPECT_EQ(printed(blocks), "BlockPattern [6, 6] with 18 entries in 2 tiles of 3");
}

TEST(Patterns, StructureCostsOneRunForEachRow) {
  constexpr int64_t kLength = 200000;
  reset_peak_memory();
  const int64_t before = memory_stats().allocated;
  const Pattern pattern = transpose(patterns::causal(kLength) & patterns::dilated(kLength, kLength, 2));
  EXPECT_EQ(pattern.nnz(), kLength / 2 * (kLength / 2 + 1));
  EXPECT_LT(memory_stats().peak - before, 200 * kLength);
}

TEST(Patterns, ThreadsShareOnePatternAndOneLeaf) {
  const Pattern pattern = patterns::window(200, 20);
  const Tensor x = randn({200, 16}).requires_grad(true), upstream = randn_like(x);
  {
    std::vector<std::jthread> threads;
    threads.reserve(kAttentionKernels.size());
    for (const AttentionKernel kernel : kAttentionKernels) {
      threads.emplace_back(
          [&, kernel] { backward(attention(x, x, x, pattern, {.kernel = kernel}), {.seed = upstream}); });
    }
  }
  EXPECT_CLOSE(x.grad(), kAttentionKernels.size() * grad(attention(x, x, x, pattern), {x}, {.seed = upstream})[0]);
}

TEST(Patterns, RefuseBadInput) {
  const auto csr = [](const std::vector<int>& offsets, const std::vector<int>& columns) {
    return Pattern::from_csr(tensor(offsets), tensor(columns), {2, 2});
  };
  EXPECT_REFUSED(csr({0, 2, 1}, {0, 1}), "falls from 2 to 1");
  EXPECT_REFUSED(csr({0, 1}, {0}), "one more offset");
  EXPECT_REFUSED(csr({0, 1, 1}, {2}), "columns[0] is 2");
  EXPECT_REFUSED(csr({0, 1, 1}, {-1}), "columns[0] is -1");
  EXPECT_REFUSED(csr({0, 2, 2}, {1, 1}), "sorted and unique");
  EXPECT_REFUSED(csr({0, 1, 1}, {0, 1}), "from 0 to the 2 entries");
  EXPECT_REFUSED(Pattern::from_coo(tensor({0.0}), tensor({0}), {2, 2}), "rows must be i64 or i32");
  EXPECT_REFUSED(Pattern::from_dense(ones({3})), "[..., M, N]");
  EXPECT_REFUSED(patterns::causal(-1), "patterns::causal", "-1");
  EXPECT_REFUSED(patterns::causal(int64_t{1} << 31), "2147483648");
  EXPECT_REFUSED(patterns::window(4, -2), "patterns::window", "radius");
  EXPECT_REFUSED(patterns::global(4, {4}), "token 4");
  EXPECT_REFUSED(patterns::causal(3) & patterns::causal(4), "[3, 3]", "[4, 4]");
  EXPECT_REFUSED(BlockPattern(patterns::causal(3), 0), "block_size");
  EXPECT_REFUSED(expand(patterns::causal(1000), {int64_t{1} << 40, 1000, 1000}), "memory");
}

}  // namespace
}  // namespace lacuna::test
