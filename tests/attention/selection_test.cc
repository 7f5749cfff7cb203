// Selections against dense definitions. The cases of attention have the rest.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/dense_attention.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(Selections);

TEST_P(Selections, RefuseBadArguments) {
  const Tensor q = randn({2, 4, 6, 8}, device());
  const auto lists = [](const Shape& shape) { return zeros(shape, {DType::i64, device()}); };
  const auto attend = [&](const Selection& selection) { return attention(q, q, q, selection).to_vector<float>(); };
  EXPECT_REFUSED(Selection::blocks(q), "indices must be i64 or i32");
  EXPECT_REFUSED(Selection::blocks(lists({6})), "[..., lists, K]");
  EXPECT_REFUSED(Selection::blocks(lists({6, 1}), {.block_size = 0}), "at least 1");
  EXPECT_REFUSED(Selection::ranges(lists({6}), lists({5})), "[6]", "[5]");
  EXPECT_REFUSED(attend(Selection::blocks(lists({5, 1}))), "5 lists", "6 queries");
  EXPECT_REFUSED(attend(Selection::blocks(lists({4, 6, 1}))), "leading dimensions");
  EXPECT_REFUSED(attend(Selection::blocks(lists({2, 3, 6, 1}))), "4 heads", "3");
  EXPECT_REFUSED(attend(Selection::blocks(lists({3, 4, 6, 1}))), "batch");
  EXPECT_REFUSED(attention(q, q, q, Selection::blocks(lists({6, 1})), {.entry_bias = q}), "to_pattern");
  for (const int size : {1, 2, 16, 64}) {
    for (const int index : {-2, 6}) {
      EXPECT_REFUSED(attend(Selection::blocks(lists({6, 2}) + index, {size})), printed("index ", index),
                     "out of range");
      EXPECT_REFUSED(to_pattern(Selection::blocks(lists({6, 2}) + index, {size}), 6, 6), "out of range");
    }
  }
}

TEST_P(Selections, AreCopiedAndMayLiveOnAnyDevice) {
  const Tensor q = randn({3, 4}, device()), v = constant({1, 2, 4}, {3, 1});
  const Tensor chosen = tensor({2, 2, -1, -1, 0, -1}, {3, 2});
  const Selection selection = Selection::blocks(chosen);
  fill_(chosen, 1);
  EXPECT_CLOSE(attention(q, q, v, selection), {4, 0, 1});
  EXPECT_CLOSE(to(to_dense(to_pattern(selection, 3, 3)), DType::f32), {0, 0, 1, 0, 0, 0, 1, 0, 0});
  EXPECT_CLOSE(attention(q, q, v, Selection::blocks(slice(chosen, 1, 0, 0))), {0, 0, 0});
  EXPECT_CLOSE(attention(zeros_like(q), q, v, Selection::ranges(tensor(1), tensor({0, 2, 9}))), {0, 2, 3});
}

TEST_P(Selections, AgreeWithTheirPatternsAtRandomSizes) {
  manual_seed(15);
  const auto pick = [](std::initializer_list<int> choices) {
    return choices.begin()[randint(0, std::ssize(choices), {}).item<int64_t>()];
  };
  const TensorOptions whole(DType::i64, device());
  for (int trial = 0; trial < (device().is_cpu() ? 30 : 300); ++trial) {
    const int rows = pick({1, 17, 64, 129, 300}) * (device().is_cpu() ? 1 : pick({1, 9})),
              keys = pick({1, 63, 128, 333, 1000});
    const int width = pick({8, 64, 100}), heads = pick({1, 2, 4}), listed = pick({0, 1, 3, 40});
    const BlockSelectionOptions options{pick({1, 5, 16, 64, 100, 128}), pick({1, 1, 3, 32, 128}), pick({0, 1}) == 1};
    const DType dtype = pick({0, 1}) == 1 ? DType::f32 : DType::f16;
    SCOPED_TRACE(printed("trial ", trial, ": ", Shape(rows, keys, width, heads, listed),
                         Shape(options.block_size, options.queries), dtype));
    const Selection selection =
        listed == 0 ? Selection::ranges(randint(-9, keys, {1, heads, rows}, whole), randint(0, 2 * keys, {rows}, whole))
                    : Selection::blocks(randint(-1, (keys - 1) / options.block_size + 1,
                                                {1, heads, (rows - 1) / options.queries + 1, listed}, whole),
                                        options);
    const Tensor q = leaf({1, 4, rows, width}, device(), dtype), k = leaf({1, 2, keys, width}, device(), dtype),
                 v = leaf(k.shape(), device(), dtype);
    const Tensor sees =
        expand(unsqueeze(to_dense(to_pattern(selection, rows, keys)), 2), {1, heads, 4 / heads, rows, keys});
    const Tensor weights = dense_weights(reshape(to(q, DType::f64), {2, 2, rows, width}),
                                         transpose(to(k, DType::f64), 0, 1), reshape(sees, {2, 2, rows, keys}));
    const Tensor expected = reshape(matmul(weights, transpose(to(v, DType::f64), 0, 1)), q.shape()),
                 actual = attention(q, k, v, selection);
    const Tensor seed = randn_like(q);
    const Tensors found = grad(actual, {q, k, v}, {.seed = seed}),
                  wanted = grad(expected, {q, k, v}, {.seed = to(seed, DType::f64)});
    EXPECT_TRUE(is_close_in_norm(actual, expected.to_vector<double>()));
    for (int i = keys == 1 ? 2 : 0; i < 3; ++i) {
      // Where no row has two keys, the gradients of q and k are sums of terms of about 1 that cancel.
      const double terms = amax(abs(wanted[i])).item<double>() < 1e-12 ? 1 : 0;
      EXPECT_TRUE(is_close_in_norm(found[i], wanted[i].to_vector<double>(), terms)) << i;
    }
  }
}

TEST_P(Selections, ReplayWithNewIndicesAndRepeatTheirBits) {
  const Tensor q = leaf({1, 4, 768, 64}, device(), DType::bf16), k = leaf({1, 1, 768, 64}, device(), DType::bf16);
  set_deterministic(true);
  for (const auto& [size, queries] : {std::pair(0, 1), {1, 1}, {48, 1}, {128, 128}}) {
    const Tensor chosen = zeros({768 / queries, 3}, {DType::i64, device()});
    const auto step = [&] {
      const Selection selection = size == 0 ? Selection::ranges(select(chosen, 1, 1), select(chosen, 1, 2))
                                            : Selection::blocks(chosen, {size, queries});
      const Tensor out = attention(q, k, k, selection);
      const Tensors gradients = grad(out, {q, k}, {.seed = detach(q)});
      return cat({detach(out), gradients[0], gradients[1]}, 1);
    };
    CapturedStep captured(device(), step);
    for (int replay = 0; replay < 3; ++replay) {
      copy_(slice(chosen, 1, 1, 3), randint(0, 768 / std::max(size, 1), {768 / queries, 2}, chosen.options()));
      EXPECT_TRUE(equal(captured(), step())) << size;
    }
  }
  set_deterministic(false);
}

/// The parts of so many pairs take several launches on a GPU, and the keys several windows of its bitmap.
TEST_P(Selections, AgreeWithTheirPatternsWhenLong) {
  if (device().is_cpu()) GTEST_SKIP() << "the CPU has no path of its own for these sizes";
  for (const auto& [rows, size] : {std::pair(40000, 64), {100, 1}, {40000, 2}}) {
    const Tensor q = leaf({1, 16, rows, 72}, device(), DType::f16), k = leaf({1, 2, 70000, 72}, device(), DType::f16);
    const Selection selection =
        Selection::blocks(pad(randint(0, 70000 / size, {rows, 15}, {DType::i64, device()}), {0, 1}), {size, 1, true});
    const Tensor actual = attention(q, k, k, selection),
                 expected = attention(q, k, k, to_pattern(selection, rows, 70000), {.kernel = AttentionKernel::rows});
    const auto error = [](const Tensor& a, const Tensor& b) {
      return std::sqrt((sum(pow(to(a - b, DType::f32), 2)) / sum(pow(to(b, DType::f32), 2))).item<double>());
    };
    EXPECT_LT(error(actual, expected), 2e-3);
    const Tensor seed = randn_like(q);
    const Tensors found = grad(actual, {q, k}, {.seed = seed}), wanted = grad(expected, {q, k}, {.seed = seed});
    for (int i = 0; i < 2; ++i) EXPECT_LT(error(found[i], wanted[i]), 2e-3);
  }
}

/// Long lists that are in order already are copied, and any other is tidied.
TEST_P(Selections, MayBeInOrderOrNearlySo) {
  const Tensor q = randn({6, 8}, device()), k = randn({200, 8}, device()),
               lists = clone(expand(arange(0, 140, 2), {6, 70}));
  fill_(lists[1][{50, 70}], -1), fill_(lists[2][40], -1), fill_(lists[3][33], 64), fill_(lists[4][0], 7),
      fill_(lists[5][69], 199);
  const Selection selection = Selection::blocks(lists, {.causal = true});
  const AttentionOptions options{.query_offset = 150};
  EXPECT_CLOSE(attention(q, k, k, selection, options),
               attention(q, slice(k, 0, 0, 156), slice(k, 0, 0, 156),
                         slice(to_pattern(Selection::blocks(lists), 6, 200), 1, 0, 156)));
}

TEST_P(Selections, TopkIsAStableSortAtEverySize) {
  for (const DType dtype : {DType::f32, DType::f64, DType::i64}) {
    for (const auto& [length, k] :
         {std::pair(1, 1), {40, 32}, {700, 8}, {700, 33}, {5000, 3}, {5000, 2048}, {2100, 2049}}) {
      Tensor x = to(randint(-30, 30, {2, length}, {DType::i64, device()}), dtype);
      if (dtype != DType::i64) x = where(eq(x, 7), kNaN, where(eq(x, 9), -kInf, where(eq(x, 8), -0.0, x)));
      const std::vector<double> values = select(x, 0, 1).to_vector<double>();
      for (const bool largest : {true, false}) {
        std::vector<int64_t> order(length);
        std::iota(order.begin(), order.end(), 0);
        std::ranges::stable_sort(
            order, {}, [&](int64_t i) { return (std::isnan(values[i]) ? 1e9 : values[i]) * (largest ? -1 : 1); });
        order.resize(k);
        EXPECT_EQ(select(topk(x, k, {.largest = largest}).indices, 0, 1).to_vector<int64_t>(), order)
            << dtype << length << ' ' << k;
      }
    }
  }
}

}  // namespace
}  // namespace lacuna::test
