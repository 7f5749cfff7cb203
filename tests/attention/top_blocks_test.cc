// Choosing blocks, against sorting their scores.

#include <algorithm>
#include <cmath>
#include <set>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;

LACUNA_DEVICE_SUITE(TopBlocks);

/// Each list's blocks as the bits of a number.
std::vector<int64_t> as_bits(const Selection& selection) {
  const Tensor lists = to(selection.indices(), Device::cpu());
  std::vector<int64_t> bits(lists.size(-2));
  for (int64_t at = 0; const int64_t block : lists.to_vector<int64_t>())
    bits[at++ / lists.size(-1)] += block < 0 ? 0 : int64_t{1} << block;
  return bits;
}

TEST_P(TopBlocks, KeepTheBestThatAQueryMaySee) {
  const Tensor q = constant({1, 1, 1, 1, -1}, {5, 1}), summaries = constant({1, 5, 3, 4}, {4, 1});
  const auto chosen = [&](int64_t count, const TopBlocksOptions& options) {
    return as_bits(top_blocks(q, summaries, 7, count, options));
  };
  EXPECT_THAT(chosen(2, {.block_size = 2}), ElementsAre(0b1010, 0b1010, 0b1010, 0b1010, 0b0101));
  EXPECT_THAT(chosen(3, {.block_size = 2, .causal = true}), ElementsAre(0b11, 0b11, 0b111, 0b111, 0b1101));
  EXPECT_THAT(chosen(2, {.block_size = 2, .causal = true, .first = 1}), ElementsAre(0b11, 0b11, 0b101, 0b101, 0b1001));
  EXPECT_THAT(chosen(5, {.block_size = 2, .causal = true, .first = 3, .last = 2}),
              ElementsAre(0b11, 0b11, 0b111, 0b111, 0b1111));
  EXPECT_THAT(as_bits(top_blocks(q, slice(summaries, 0, 0, 2), 2, 1, {.causal = true})), ElementsAre(0, 0, 0, 1, 1));
  EXPECT_THAT(as_bits(top_blocks(q, slice(summaries, 0, 0, 1), 2, 2, {.block_size = 2, .causal = true, .first = 1})),
              ElementsAre(0, 0, 0, 1, 1));
  EXPECT_REFUSED(to_pattern(top_blocks(q, summaries, 7, 2, {.block_size = 2}), 5, 8), "among 7 keys");
  EXPECT_REFUSED(Selection::ranges(indices({0}), indices({1})).indices(), "ranges");
  EXPECT_REFUSED(chosen(2, {}), "summaries must be [..., Hk, 7, 1]");
  EXPECT_REFUSED(chosen(1, {.block_size = 2, .last = 2}), "count is 1");
  EXPECT_REFUSED(
      top_blocks(q, [&](int64_t, int64_t, int64_t) { return detach(q); }, 7, 2), "scores must be [..., 5, 7]");

  // Enough for several stretches on the CPU. The scores, which are the caller's own, stay as they are.
  const Tensor scores = randn({1000, 1000}, device()), before = clone(scores),
               positions = arange(1000, {DType::i64, device()});
  const auto score = [&](int64_t begin, int64_t end, int64_t blocks) {
    return slice(slice(scores, 0, begin, end), 1, 0, blocks);
  };
  EXPECT_TRUE(equal(top_blocks(scores, score, 1000, 1, {.causal = true}).indices(),
                    argmax(where(positions <= unsqueeze(positions, 1), scores, -kInf), 1, {.keepdim = true})));
  EXPECT_TRUE(equal(scores, before));
}

TEST_P(TopBlocks, ThatAreCausalSeeNoLaterKey) {
  const Tensor q = ones({4, 1}, device()), v = constant({1, 2, 4, 8}, {4, 1});
  for (const double x : {-9.0, 9.0}) {
    const Tensor k = constant({0, 0, 0, x}, {4, 1});
    const Selection chosen = top_blocks(q, mean(reshape(k, {2, 2, 1}), 1), 4, 1, {.block_size = 2, .causal = true});
    EXPECT_CLOSE(slice(attention(q, k, v, chosen), 0, 0, 3), {1, 1.5, 4}) << x;
  }
}

TEST_P(TopBlocks, TakeScoresThatAreNotFinite) {
  for (const DType dtype : kFloats) {
    const auto chosen = [&](const std::vector<double>& scores, int64_t count, const TopBlocksOptions& options) {
      const Tensor row = constant(scores, {1, 4}, dtype);
      return as_bits(top_blocks(row, [&](int64_t, int64_t, int64_t) { return detach(row); }, 4, count, options))[0];
    };
    EXPECT_EQ(chosen({-kInf, -kInf, 0, 1}, 3, {}), 0b1100);
    EXPECT_EQ(chosen({-kInf, -kInf, -kInf, 1}, 9, {.causal = true}), 0b1000);
    EXPECT_EQ(chosen({-kInf, -kInf, -kInf, -kInf}, 4, {}), 0);
    EXPECT_EQ(chosen({-kInf, -kInf, -kInf, -kInf}, 4, {.first = 1, .last = 1}), 0b1001);
    EXPECT_EQ(chosen({0, kNaN, kNaN, 0}, 2, {.first = 1, .last = 1}), 0b1001);
    EXPECT_EQ(chosen({0, kInf, kInf, 0}, 2, {.first = 1, .last = 1}), 0b1001);
    EXPECT_EQ(chosen({0, kInf, kNaN, 0}, 2, {.last = 1}), 0b1100);
  }
}

std::set<int64_t> best_by_sorting(const double* scores, int64_t reach, int64_t count, int first, int last) {
  std::set<int64_t> best;
  std::vector<int64_t> others;
  for (int64_t block = 0; block < reach; ++block) {
    if (block < first || block >= reach - last)
      best.insert(block);
    else if (scores[block] != -kInf)
      others.push_back(block);
  }
  std::ranges::stable_sort(others, {},
                           [&](int64_t block) { return std::isnan(scores[block]) ? -kInf : -scores[block]; });
  others.resize(std::min(std::ssize(others), count - first - last));
  best.insert(others.begin(), others.end());
  return best;
}

/// The scores are [..., rows, blocks].
void expect_the_best(const Selection& chosen, const Tensor& scores, int64_t keys, const TopBlocksOptions& options) {
  const Tensor lists = chosen.indices();
  const int64_t rows = scores.size(-2), blocks = scores.size(-1), count = lists.size(-1), size = options.block_size;
  ASSERT_EQ(lists.numel() / count, scores.numel() / blocks);
  const std::vector<double> values = scores.to_vector<double>();
  const std::vector<int64_t> found = lists.to_vector<int64_t>();
  for (int64_t list = 0; list < lists.numel() / count; ++list) {
    const int64_t seen = options.causal ? std::max<int64_t>(list % rows + keys - rows + 1, 0) : keys;
    std::multiset<int64_t> own(found.begin() + list * count, found.begin() + (list + 1) * count);
    own.erase(-1);
    const std::set<int64_t> best =
        best_by_sorting(&values[list * blocks], (seen + size - 1) / size, count, options.first,
                        std::max(options.last, options.causal && size > 1 ? 1 : 0));
    ASSERT_THAT(own, testing::ElementsAreArray(best)) << "list " << list;
  }
}

/// Small whole numbers are exact in every dtype, and often tie.
TEST_P(TopBlocks, AreThoseOfAStableSort) {
  manual_seed(32);
  const auto pick = [](std::initializer_list<int> choices) {
    return choices.begin()[randint(0, std::ssize(choices), {}).item<int64_t>()];
  };
  for (int trial = 0; trial < 64; ++trial) {
    const DType dtype = kFloats[trial % 4];
    const int rows = pick({1, 5, 16, 37}), blocks = pick({1, 7, 64, 257, 1500, 4000}), width = pick({1, 8, 40, 64});
    TopBlocksOptions options{pick({1, 1, 3}), pick({0, 1}) == 1, pick({0, 0, 2}), pick({0, 0, 3}), pick({1, 2})};
    const int64_t keys = blocks * options.block_size - pick({0, options.block_size - 1}),
                  count = 5 + pick({1, 3, 11, 30, 300, 1100});
    SCOPED_TRACE(printed("trial ", trial, ": ", Shape(rows, blocks, width, count), dtype));
    const auto draw = [&](const Shape& shape) { return to(randint(-3, 4, shape), DType::f64); };
    const Tensor q = draw({2, 4, rows, width}), weights = draw({2, rows, 4});
    // The trend makes each block beat most of those before it.
    Tensor summaries = draw({2, 2, blocks, width}) +
                       pick({0, 1}) * floor(unsqueeze(arange(blocks, DType::f64), 1) * (200.0 / (blocks + 200)));
    if (trial % 3 == 0) summaries = where(rand({blocks, 1}) < 0.01, kNaN, summaries);
    Tensor scores = matmul(q, transpose(repeat_interleave(summaries, 2, 1), 2, 3));
    if (trial % 8 >= 4) {
      const auto rule = [](const Tensor& product, const Tensor& weight, const Tensor& block) {
        return where(eq(block % 5, 2), -kInf, weight * relu(product));
      };
      scores = rule(scores, unsqueeze(transpose(weights, 1, 2), 3), arange(blocks));
      options.score = [rule, own = to(weights, {dtype == DType::f64 ? dtype : DType::f32, device()})](
                          const Tensor& product, const AttentionPair& at) {
        return rule(product, take(own, {at.batch, at.query, at.head}), at.key);
      };
    }
    expect_the_best(top_blocks(to(q, {dtype, device()}), to(summaries, {dtype, device()}), keys, count, options),
                    sum(reshape(scores, {2, -1, options.heads, rows, blocks}), 2), keys, options);
  }
}

TEST_P(TopBlocks, AreFoundAmongVeryMany) {
  constexpr int64_t kKeys = (1 << 24) + 77;
  const Tensor summaries = zeros({kKeys, 1}, device());
  fill_(summaries[kKeys - 2], 2), fill_(summaries[5], 1);
  EXPECT_THAT(top_blocks(ones({1, 1}, device()), summaries, kKeys, 3).indices().to_vector<int64_t>(),
              testing::UnorderedElementsAre(0, 5, kKeys - 2));
}

TEST_P(TopBlocks, RefuseAScoreThatDoesNotFit) {
  const Tensor q = randn({6, 9, 8}, device()), summaries = randn({2, 9, 8}, device()), table = randn({4}, device());
  EXPECT_REFUSED(top_blocks(q, summaries, 9, 2, {.heads = 2}), "heads is 2", "3 heads");
  const BlockScorer own = [&](int64_t, int64_t, int64_t) { return randn({6, 9, 9}, device()); };
  EXPECT_REFUSED(top_blocks(q, own, 9, 2, {.heads = 3}), "go with summaries");
  const auto by_distance = [&](const Tensor& s, const AttentionPair& at) {
    return s + take(table, {at.query - at.key});
  };
  const auto chosen = [&](int64_t tokens) {
    return top_blocks(slice(q, 1, 0, tokens), slice(summaries, 1, 0, tokens), tokens, 2,
                      {.causal = true, .score = by_distance})
        .indices()
        .to_vector<int64_t>();
  };
  EXPECT_NO_THROW(chosen(4));
  EXPECT_REFUSED(chosen(5), "take", "4");
}

}  // namespace
}  // namespace lacuna::test
