// The memory that patterns take, and how soon too large a one is refused.

#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

constexpr int64_t kMegabyte = 1 << 20;

class PatternSize : public testing::Test {
 protected:
  void TearDown() override { set_memory_limit(usual_limit_); }

  static void allow(int64_t megabytes) { set_memory_limit(memory_stats().allocated + megabytes * kMegabyte); }

  /// What the call took before it was refused.
  static int64_t megabytes_until_refusal(const std::function<void()>& call) {
    const int64_t before = memory_stats().allocated;
    reset_peak_memory();
    EXPECT_TRUE(refuses(call, {"cannot allocate"}));
    EXPECT_EQ(memory_stats().allocated, before);
    return (memory_stats().peak - before) / kMegabyte;
  }

 private:
  int64_t usual_limit_ = memory_limit();
};

std::vector<int64_t> multiples(int64_t step, int64_t end) { return arange(0, end, step).to_vector<int64_t>(); }

TEST_F(PatternSize, FindNeedsNoListOfEntries) {
  allow(8);
  const Pattern causal = patterns::causal(100000);
  const Tensor rows = tensor({99999, 5}), columns = tensor({7, 6});
  EXPECT_EQ(causal.find(rows, columns).to_vector<int64_t>(), (std::vector<int64_t>{int64_t{99999} * 50000 + 7, -1}));
  const CsrTensor one = CsrTensor::from_coo(tensor({3}), tensor({2}), ones({1}), {100000, 100000});
  EXPECT_EQ((causal & one.pattern()).nnz(), 1);
}

TEST_F(PatternSize, FindInRunsAgreesWithTheListOfEntries) {
  const Pattern runs = patterns::stack({patterns::axial({9, 11}), patterns::dilated(99, 20, 3)});
  const Pattern listed = Pattern::from_csr(runs.row_offsets(), runs.columns(), runs.shape());
  const Tensor rows = randint(0, 2 * 99, {2000}), columns = randint(0, 99, {2000});
  EXPECT_TRUE(equal(runs.find(rows, columns), listed.find(rows, columns)));
  EXPECT_TRUE(equal(runs.find(runs.rows(), runs.columns()), arange(runs.nnz())));
}

TEST_F(PatternSize, EvenlySpacedColumnsTakeOneRun) {
  allow(40);
  EXPECT_EQ(patterns::axial({400, 400}).nnz(), 160000 * 799);
  EXPECT_EQ(patterns::axial({40, 40, 40}).nnz(), 64000 * 118);
  allow(8);
  EXPECT_EQ(layouts::fixed(10000).blocks.nnz(), 10000 * 2503);
  EXPECT_EQ(layouts::fixed(10000, {.horizontal = true}).blocks.nnz(), 7500 * 2503 + 2500 * 10000);
  EXPECT_EQ(BlockPattern::from_layout(layouts::fixed(1000), 1).nnz(), 1000 * 253);
  EXPECT_EQ(patterns::global(10000, multiples(10, 10000)).nnz(), 9000 * 1000 + 1000 * 10000);
  allow(2);
  const Pattern global = patterns::global(2000, multiples(10, 2000));
  EXPECT_TRUE(equal(transpose(global), global));
  allow(100);
  const Pattern fixed = layouts::fixed(200000).blocks;
  EXPECT_EQ(transpose(fixed).nnz(), fixed.nnz());
}

TEST_F(PatternSize, StridesChangeNoEntry) {
  for (const Shape& sizes : {Shape(5, 1, 4), Shape(1, 6), Shape(6, 1), Shape(3, 4, 2, 3), Shape(7)}) {
    EXPECT_TRUE(equal(to_dense(patterns::axial(sizes)), patterns::grid_distances(sizes, {.p = 0}) <= 1)) << sizes;
  }
  std::vector<int64_t> tokens = multiples(3, 40);
  tokens.insert(tokens.end(), {40, 41, 50, 55, 60, 62, 64, 66, 68, 70, 72, 74, 76, 77});
  const Pattern global = patterns::global(80, tokens);
  const auto is_token = [&](int64_t at) { return std::ranges::count(tokens, at) > 0; };
  EXPECT_TRUE(equal(
      global, patterns::from_predicate(80, 80, [&](int64_t i, int64_t j) { return is_token(i) || is_token(j); })));
  for (const Pattern& pattern : {global, global & patterns::causal(80), global | patterns::dilated(80, 9, 4), ~global,
                                 layouts::fixed(80, {.horizontal = true}).blocks, patterns::axial({8, 10})}) {
    EXPECT_TRUE(equal(to_dense(transpose(pattern)), transpose(to_dense(pattern), 0, 1)));
  }
}

TEST_F(PatternSize, MixturesOfStridesAreTransposedExactly) {
  Generator generator(0);
  const auto below = [&](int64_t end) { return randint(0, end, {1}, generator).item<int64_t>(); };
  const auto any_pattern = [&] {
    const std::vector<Pattern> kinds{patterns::global(60, multiples(2 + below(6), 60)),
                                     layouts::fixed(60, {.local = 2 + below(6), .causal = below(2) == 0}).blocks,
                                     patterns::dilated(60, below(30), 1 + below(6)), patterns::axial({12, 5}),
                                     patterns::random(60, 60, 0.01, generator)};
    return kinds[below(std::ssize(kinds))];
  };
  for (int time = 0; time < 100; ++time) {
    const Pattern a = any_pattern(), b = any_pattern();
    for (const Pattern& pattern : {a | b, a & b, a & ~b, patterns::stack({a, b})})
      ASSERT_TRUE(equal(to_dense(transpose(pattern)), transpose(to_dense(pattern), -2, -1))) << time;
  }
}

TEST_F(PatternSize, TooManyRunsAreRefusedBeforeTheyAreMade) {
  const Pattern thirds = patterns::dilated(1000000, 1000000, 3), wide = patterns::dilated(200000, 200000, 40),
                other = patterns::dilated(200000, 200000, 41), graph = patterns::random(1000, 1000, 0.05);
  allow(2000);
  EXPECT_LT(megabytes_until_refusal([&] { ~thirds; }), 50);
  EXPECT_LT(megabytes_until_refusal([&] { wide | other; }), 50);
  EXPECT_LT(megabytes_until_refusal([&] { BlockPattern(patterns::dilated(1000000, 1000000, 100), 4); }), 50);
  EXPECT_LT(megabytes_until_refusal([&] { BlockPattern::from_layout(wide, 2); }), 50);
  EXPECT_LT(megabytes_until_refusal([] { patterns::dilated_grid({1000, 1000}); }), 50);
  EXPECT_LT(megabytes_until_refusal([] { patterns::swin({1000, 1000}, 500); }), 50);
  EXPECT_LT(megabytes_until_refusal([] { layouts::fixed(100000, {.local = 8, .global = 2}); }), 50);
  // These reserve their many rows first.
  EXPECT_LT(megabytes_until_refusal([] { patterns::local({3000, 3000}, 200); }), 200);
  EXPECT_LT(megabytes_until_refusal([&] { expand(graph, {5000, 1000, 1000}); }), 200);
  EXPECT_LT(megabytes_until_refusal([&] { patterns::stack(std::vector(5000, graph)); }), 200);
  EXPECT_LT(megabytes_until_refusal([&] { patterns::block_diagonal(std::vector(5000, graph)); }), 200);
}

TEST_F(PatternSize, AFewLongRowsAreNoReasonToRefuse) {
  const Pattern first_rows = slice(patterns::dilated(30000, 30000, 3), 0, 0, 20);
  const Pattern top = patterns::block_diagonal({first_rows, patterns::full(100000, 0)});
  allow(20);
  EXPECT_EQ((~top).nnz(), int64_t{100020} * 30000 - 20 * 10000);
}

TEST_F(PatternSize, TransposingAgainAndAgainMakesNoChain) {
  for (const Pattern& first : {patterns::causal(20), patterns::random(20, 20, 0.1)}) {
    allow(1);
    Pattern pattern = first;
    for (int time = 0; time < 300000; ++time) pattern = transpose(pattern);
    EXPECT_TRUE(equal(pattern, first));
  }
  const Pattern orphan = transpose(patterns::causal(20));
  EXPECT_TRUE(equal(transpose(orphan), patterns::causal(20)));
}

TEST_F(PatternSize, AChainOfLayoutsIsFreedInALoop) {
  const int64_t before = memory_stats().allocated;
  {
    const Pattern first = patterns::full(8, 8);
    Pattern pattern = first;
    for (int time = 0; time < 100000; ++time) pattern = BlockPattern(pattern, 2).layout();
    EXPECT_EQ(pattern.nnz(), 1);
  }
  EXPECT_EQ(memory_stats().allocated, before);
}

TEST_F(PatternSize, MemoryThatTheSystemRefusesIsAnErrorAndIsNotCounted) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "AddressSanitizer cannot run with a limit on addresses";
#endif
  int64_t pages = 0;
  ASSERT_TRUE(std::ifstream("/proc/self/statm") >> pages);
  allow(100000);
  empty_cache();
  rlimit usual{};
  getrlimit(RLIMIT_AS, &usual);
  // The first is too little for the pattern's offsets, and the second for its runs.
  for (const int64_t megabytes : {1000, 4000}) {
    const rlimit tight{static_cast<rlim_t>(pages * sysconf(_SC_PAGESIZE) + megabytes * kMegabyte), usual.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_AS, &tight), 0);
    EXPECT_LT(megabytes_until_refusal([] { patterns::causal(400000000); }), megabytes);
    setrlimit(RLIMIT_AS, &usual);
  }
}

}  // namespace
}  // namespace lacuna::test
