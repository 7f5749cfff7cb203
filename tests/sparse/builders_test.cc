// Patterns on grids and graphs, random patterns, and block layouts.

#include <cmath>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;

/// The pairs of points of a 5 x 7 grid for which a rule on their rows and columns holds.
Pattern on_grid(const std::function<bool(int64_t, int64_t, int64_t, int64_t)>& rule) {
  return patterns::from_predicate(35, 35, [&](int64_t i, int64_t j) { return rule(i / 7, i % 7, j / 7, j % 7); });
}

TEST(GridPatterns, FollowTheirRules) {
  EXPECT_TRUE(equal(patterns::axial({5, 7}), on_grid([](auto y, auto x, auto v, auto u) { return y == v || x == u; })));
  EXPECT_TRUE(equal(patterns::dilated_grid({5, 7}, 3),
                    on_grid([](auto y, auto x, auto v, auto u) { return (y - v) % 3 == 0 && (x - u) % 3 == 0; })));
  EXPECT_TRUE(equal(patterns::swin({5, 7}, 3, 1), on_grid([](auto y, auto x, auto v, auto u) {
                      return (y + 2) / 3 == (v + 2) / 3 && (x + 2) / 3 == (u + 2) / 3;
                    })));
  EXPECT_TRUE(equal(patterns::local({5, 7}, 5), on_grid([](auto y, auto x, auto v, auto u) {
                      return (y - v) * (y - v) + (x - u) * (x - u) < 25;
                    })));
}

TEST(GridPatterns, LocalIsAThresholdOnTheDistances) {
  EXPECT_CLOSE(select(patterns::grid_distances({2, 2}, {.p = 1, .weights = {3, 1}}), 0, 0), {0, 1, 3, 4});
  EXPECT_CLOSE(select(patterns::grid_gaussian({2, 2}, 2), 0, 0),
               {1, std::exp(-0.125), std::exp(-0.125), std::exp(-0.25)});
  for (const double p : {0.0, 0.5, 1.0, 2.0, kInf}) {
    for (const double distance : {0.0, 1.0, 2.0, 2.5, kInf}) {
      const patterns::DistanceOptions options{p, {1, 0, -1.5}};
      EXPECT_TRUE(equal(to_dense(patterns::local({4, 2, 5}, distance, options)),
                        patterns::grid_distances({4, 2, 5}, options) < distance))
          << p << " " << distance;
    }
  }
}

TEST(RectangularPatterns, PutTheLastQueryAtTheLastKey) {
  for (const auto& [m, n] : {std::pair<int64_t, int64_t>(1, 9), {4, 9}, {9, 9}, {9, 4}, {0, 3}, {3, 0}}) {
    const int64_t offset = n - m;
    EXPECT_TRUE(equal(patterns::rectangular::causal(m, n),
                      patterns::from_predicate(m, n, [&](int64_t i, int64_t j) { return j <= i + offset; })));
    for (const int64_t radius : {int64_t{0}, int64_t{2}, INT64_MAX}) {
      EXPECT_TRUE(equal(
          patterns::rectangular::window(m, n, radius),
          patterns::from_predicate(m, n, [&](int64_t i, int64_t j) { return std::abs(i + offset - j) <= radius; })));
    }
  }
  EXPECT_REFUSED(patterns::rectangular::window(2, 3, -1), "radius must not be negative");
}

TEST(Alibi, GoesByTheDistanceFromTheQuery) {
  const Tensor slopes = patterns::alibi_slopes(6);
  EXPECT_CLOSE(slopes, {0x1p-2, 0x1p-4, 0x1p-6, 0x1p-8, 0x1p-1, 0x1p-3});
  for (const double threshold : {-1.0, 0.0, 0.5, 0.7, kInf}) {
    EXPECT_TRUE(equal(to_dense(patterns::alibi(6, 20, threshold)),
                      reshape(slopes, {6, 1, 1}) * patterns::grid_distances({20}) < threshold))
        << threshold;
  }
}

TEST(RandomPatterns, HaveTheirDensityEverywhere) {
  const Tensor shares = mean(to(to_dense(patterns::random(20000, 4, 0.3)), DType::f64), 0);
  EXPECT_CLOSE(shares, {0.3, 0.3, 0.3, 0.3}, 0.04);
  EXPECT_EQ(patterns::random(5, 5, 0).nnz(), 0);
  EXPECT_EQ(patterns::random(5, 5, 1).nnz(), 25);
  EXPECT_NEAR(patterns::random(100000, 1000000, 1e-6).nnz(), 1e5, 2e3);
  Generator first(4), second(4);
  EXPECT_TRUE(equal(patterns::random(9, 9, 0.5, first), patterns::random(9, 9, 0.5, second)));
}

TEST(RandomPatterns, FollowTheirWeights) {
  const Pattern drawn = patterns::random_weighted(expand(tensor({0.0, 1.0, 3.0}), {50000, 3}), 2000);
  EXPECT_CLOSE(patterns::degrees(transpose(drawn)), {0, 500, 1500}, 0.15);
  EXPECT_EQ(drawn.nnz(), 2000);
  EXPECT_REFUSED(patterns::random_weighted(eye(3), 4), "4 of the 3");
}

TEST(Graphs, GainReverseEdgesAndLoops) {
  const Pattern graph = Pattern::from_coo(tensor({0, 0}), tensor({1, 2}), {4, 4});
  EXPECT_THAT(patterns::degrees(graph).to_vector<int>(), ElementsAre(2, 0, 0, 0));
  EXPECT_THAT(patterns::degrees(patterns::with_self_loops(patterns::symmetrize(graph))).to_vector<int>(),
              ElementsAre(3, 2, 2, 1));
  EXPECT_REFUSED(patterns::symmetrize(patterns::full(2, 3)), "symmetrize", "[2, 3]");
}

TEST(Layouts, FollowTheirRules) {
  const auto where = [](const std::function<bool(int64_t, int64_t)>& rule) {
    return patterns::from_predicate(10, 10, rule);
  };
  EXPECT_TRUE(
      equal(layouts::fixed(10).blocks, where([](auto i, auto j) { return i / 4 == j / 4 || j % 4 == 3 || j == 9; })));
  EXPECT_TRUE(equal(layouts::variable(10, {.windows = {1, 3}}).blocks,
                    where([](auto i, auto j) { return (i + 2) / 3 == (j + 2) / 3 || j == 0; })));
  EXPECT_TRUE(equal(layouts::longformer(10, {.global = {{4, 6}}}).blocks,
                    where([](auto i, auto j) { return std::abs(i - j) < 2 || i / 2 == 2 || j / 2 == 2; })));
  EXPECT_TRUE(equal(layouts::bigbird(10, {.random = 0}).blocks, layouts::longformer(10).blocks));
}

TEST(Layouts, CausalOnesNeverLookAhead) {
  for (const BlockLayout& layout : {layouts::fixed(12, {.global = 2, .variants = 2, .causal = true, .heads = 2}),
                                    layouts::variable(12, {.random = 3, .causal = true, .heads = 2}),
                                    layouts::bigbird(12, {.random = 3, .causal = true, .heads = 2})}) {
    EXPECT_EQ((layout.blocks & ~patterns::causal(12)).nnz(), 0);
    EXPECT_TRUE(equal(BlockPattern::from_layout(layout, 4).pattern(),
                      BlockPattern::from_layout(layout.blocks, 4).pattern() & patterns::causal(48)));
    EXPECT_FALSE(equal(slice(layout.blocks, 0, 0, 1), slice(layout.blocks, 0, 1, 2)));
  }
  EXPECT_TRUE(
      equal(BlockPattern::from_layout(layouts::longformer(3, {.causal = true}), 2).pattern(), patterns::causal(6)));
  EXPECT_TRUE(equal(BlockPattern::from_layout(layouts::longformer(3), 2).pattern(), patterns::full(6, 6)));
}

TEST(Layouts, RandomBlocksAreDistinct) {
  const Tensor counts = patterns::degrees(layouts::bigbird(200, {.random = 7, .window = 1, .global = 0}).blocks);
  EXPECT_CLOSE(stack({amin(counts), amax(counts)}), {7, 8});
}

TEST(Builders, RefuseBadInput) {
  EXPECT_REFUSED(patterns::swin({4, 4}, 2, 2), "shift");
  EXPECT_REFUSED(patterns::local({4, 4}, 1, {.weights = {1}}), "1 weights");
  EXPECT_REFUSED(patterns::axial({100000, 100000}), "10000000000");
  EXPECT_REFUSED(patterns::random(2, 2, 1.5), "density");
  EXPECT_REFUSED(patterns::random(2000000, 2000000, 0.5), "memory");
  EXPECT_REFUSED(layouts::fixed(8, {.global = 3}), "does not divide");
  EXPECT_REFUSED(layouts::fixed(8, {.variants = 2}), "variants");
  EXPECT_REFUSED(layouts::variable(8, {.horizontal = true, .causal = true}), "both");
  EXPECT_REFUSED(layouts::longformer(8, {.global = {{3, 1}}}), "from 3 to 1");
}

}  // namespace
}  // namespace lacuna::test
