// Arguments of attention that could mean two things are refused.

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

TEST(AttentionGuards, SamplesAreNeverTakenForHeads) {
  const Tensor x = randn({2, 2, 4, 8});
  const Pattern pattern = patterns::causal(4);
  for (const Shape& shape : {Shape(2, 1, 4), Shape(2, 4, 4)}) {
    EXPECT_REFUSED(attention(x, x, x, {.mask = ones(shape, DType::boolean)}), "mask", "taken for heads", "unsqueeze");
    EXPECT_REFUSED(attention(x, x, x, {.bias = ones(shape)}), "bias", "taken for heads");
    EXPECT_REFUSED(attention_weights(x, x, pattern, {.bias = ones(shape)}), "taken for heads");
  }
  EXPECT_REFUSED(attention(x, x, x, pattern, {.entry_bias = ones({2, 10})}), "entry_bias", "taken for heads");
  const Tensor msa = randn({2, 2, 4, 2, 8});
  EXPECT_REFUSED(evoformer_attention(msa, msa, msa, {.pair = ones({2, 4, 4})}), "pair", "unsqueeze");
  EXPECT_REFUSED(evoformer_attention(msa, msa, msa, {.mask = ones({2, 1, 1, 4})}), "mask", "unsqueeze");

  const Tensor is_real = arange(4) < reshape(tensor(std::vector<int64_t>{4, 1}), {2, 1, 1, 1});
  const Tensor out = attention(x, x, x, {.mask = is_real});
  EXPECT_CLOSE(out[0], attention(x[0], x[0], x[0]));
  EXPECT_CLOSE(out[1], expand(slice(x[1], 1, 0, 1), {2, 4, 8}));
  EXPECT_CLOSE(attention(x, x, x, {.mask = is_real[1]})[1], out[1]);
}

TEST(AttentionGuards, APartMustBeToldItsPositions) {
  const Tensor x = randn({2, 8, 4}), slopes = tensor({0.5F, 0.25F}), table = randn({2, 5});
  const auto part = [&](int64_t begin, const AttentionOptions& options) {
    return attention_with_lse(x, slice(x, 1, begin, begin + 4), slice(x, 1, begin, begin + 4), options);
  };
  EXPECT_REFUSED(part(0, {.alibi_slopes = slopes}), "query_offset");
  EXPECT_REFUSED(part(0, {.relative_bias = table}), "query_offset");
  EXPECT_REFUSED(attention_with_lse(x, x, x, Selection::blocks(zeros({8, 1}, DType::i64), {4, 1, true})),
                 "query_offset");
  EXPECT_CLOSE(merge_attention({part(0, {.alibi_slopes = slopes, .query_offset = 0}),
                                part(4, {.alibi_slopes = slopes, .query_offset = -4})})
                   .out,
               attention(x, x, x, {.alibi_slopes = slopes}));
}

TEST(AttentionGuards, ASliceOfAPatternRemembersThatItHasMoved) {
  const Tensor x = randn({2, 8, 4}), slopes = tensor({0.5F, 0.25F}), few = slice(x, 1, 2, 5), seen = slice(x, 1, 0, 5);
  const Pattern whole = patterns::causal(8), rows = slice(whole, 0, 2, 5);
  const Tensor expected = slice(attention(x, x, x, whole, {.alibi_slopes = slopes}), 1, 2, 5);
  for (const Pattern& moved :
       {rows, patterns::full(3, 8) & rows, ~~rows, unsqueeze(rows, 0), patterns::stack({rows, rows}),
        expand(rows, {2, 3, 8}), transpose(transpose(rows)), BlockPattern(rows, 2).pattern()}) {
    EXPECT_REFUSED(attention(few, x, x, moved, {.alibi_slopes = slopes}), "query_offset", "it is 2");
    EXPECT_CLOSE(attention(few, x, x, moved, {.alibi_slopes = slopes, .query_offset = 2}), expected);
  }
  EXPECT_REFUSED(attention(x, few, few, transpose(rows), {.alibi_slopes = slopes}), "it is -2");
  EXPECT_CLOSE(attention(few, seen, seen, slice(rows, 1, 0, 5), {.alibi_slopes = slopes}), expected);
}

}  // namespace
}  // namespace lacuna::test
