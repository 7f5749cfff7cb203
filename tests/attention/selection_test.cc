// Selections, choosing blocks, and the learned methods against dense definitions. The cases of attention have the rest.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;

LACUNA_DEVICE_SUITE(Selections);

Tensor on_host(const Tensor& x) { return to(detach(x), {DType::f64, Device::cpu()}); }

Tensor dense_weights(const Tensor& q, const Tensor& k, const Tensor& sees) {
  return softmax(where(sees, matmul(q, transpose(k, -2, -1)) / std::sqrt(q.size(-1)), -kInf));
}

Tensor pairs_where(int64_t rows, int64_t columns, const std::function<bool(int64_t, int64_t)>& holds) {
  std::vector<bool> values;
  values.reserve(rows * columns);
  for (int64_t at = 0; at < rows * columns; ++at) values.push_back(holds(at / columns, at % columns));
  return tensor(values, {rows, columns});
}

/// Token t's keys up to its own, in the best `count` blocks by score(t, block).
Tensor best_blocks_by(int64_t tokens, int64_t size, int64_t count,
                      const std::function<double(int64_t, int64_t)>& score) {
  return pairs_where(tokens, tokens, [&](int64_t t, int64_t j) {
    int64_t better = 0;
    for (int64_t block = 0; j <= t && block <= t / size; ++block)
      better += std::pair(-score(t, block), block) < std::pair(-score(t, j / size), j / size) ? 1 : 0;
    return j <= t && better < count;
  });
}

void expect_same_with_gradients(const Tensor& actual, const Tensor& expected, const Tensors& inputs) {
  EXPECT_CLOSE(actual, expected);
  const Tensor seed = randn_like(actual);
  const Tensors found = grad(actual, inputs, {.seed = seed}),
                wanted = grad(expected, inputs, {.seed = to(seed, expected.options())});
  for (std::size_t i = 0; i < inputs.size(); ++i) EXPECT_CLOSE(found[i], wanted[i]) << "input " << i;
}

Tensor leaf(const Shape& shape, Device device, DType dtype = DType::f64) {
  return randn(shape, {dtype, device}).requires_grad(true);
}
/// Head h of the only sample, on the CPU, with its gradient.
Tensor head_of(const Tensor& x, int64_t h) { return to(select(select(x, 0, 0), 0, h), Device::cpu()); }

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
  for (const auto& [rows, size] : {std::pair(40000, 64), {100, 1}}) {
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

/// Each list's blocks as the bits of a number.
std::vector<int64_t> as_bits(const Selection& selection) {
  const Tensor lists = to(selection.indices(), Device::cpu());
  std::vector<int64_t> bits(lists.size(-2));
  for (int64_t at = 0; const int64_t block : lists.to_vector<int64_t>())
    bits[at++ / lists.size(-1)] += block < 0 ? 0 : int64_t{1} << block;
  return bits;
}

TEST_P(Selections, TopBlocksKeepTheBestThatAQueryMaySee) {
  const Tensor q = constant({1, 1, 1, 1, -1}, {5, 1}), summaries = constant({1, 5, 3, 4}, {4, 1});
  const auto chosen = [&](int64_t count, TopBlocksOptions options) {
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

TEST_P(Selections, ACausalChoiceSeesNoLaterKey) {
  const Tensor q = ones({4, 1}, device()), v = constant({1, 2, 4, 8}, {4, 1});
  for (const double x : {-9.0, 9.0}) {
    const Tensor k = constant({0, 0, 0, x}, {4, 1});
    const Selection chosen = top_blocks(q, mean(reshape(k, {2, 2, 1}), 1), 4, 1, {.block_size = 2, .causal = true});
    EXPECT_CLOSE(slice(attention(q, k, v, chosen), 0, 0, 3), {1, 1.5, 4}) << x;
  }
}

TEST_P(Selections, TopBlocksTakeScoresThatAreNotFinite) {
  for (const DType dtype : kFloats) {
    const auto chosen = [&](const std::vector<double>& scores, int64_t count, TopBlocksOptions options) {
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

TEST_P(Selections, TheLearnedMethodsChooseAnewInAReplay) {
  const Tensor x = randn({1, 70, 5}, device()), q = randn({1, 2, 70, 8}, device());
  const nn::MoBA moba({8, 3});
  nn::NSA nsa(5, 2, 8, {8, 4, 8, 4, 5});
  nn::DSAIndexer indexer(5, {.keys = 6});
  nsa.to(device()), indexer.to(device());
  const auto step = [&] {
    const NoGrad no_grad;
    return stack({moba(q, q, q), nsa(x, q, q, q), attention(q, q, q, indexer(x))});
  };
  CapturedStep captured(device(), step);
  for (int replay = 0; replay < 4; ++replay) {
    copy_(x, randn_like(x)), copy_(q, randn_like(q));
    EXPECT_CLOSE(captured(), step());
  }
}

TEST_P(Selections, MoBAMatchesItsDefinition) {
  constexpr int64_t kTokens = 53, kSize = 8;
  const Tensor q = leaf({1, 4, kTokens, 6}, device()), k = leaf({1, 2, kTokens, 6}, device()),
               v = leaf(k.shape(), device());
  Tensors heads;
  for (int64_t h = 0; h < 4; ++h) {
    const std::vector<double> products = matmul(head_of(q, h), transpose(head_of(k, h / 2), 0, 1)).to_vector<double>();
    const Tensor sees = best_blocks_by(kTokens, kSize, 3, [&](int64_t t, int64_t block) {
      const auto first = products.begin() + t * kTokens + block * kSize;
      return block == t / kSize ? kInf : std::reduce(first, first + kSize) / kSize;
    });
    heads.push_back(matmul(dense_weights(head_of(q, h), head_of(k, h / 2), sees), head_of(v, h / 2)));
  }
  expect_same_with_gradients(nn::MoBA({kSize, 3})(q, k, v), unsqueeze(stack(heads), 0), {q, k, v});
  EXPECT_CLOSE(nn::MoBA({kSize, 7})(q, k, v), attention(q, k, v, patterns::causal(kTokens)));
  EXPECT_REFUSED(nn::MoBA()(q, slice(k, 2, 0, 9), slice(v, 2, 0, 9)), "last M of the tokens");
}

TEST_P(Selections, NSAMatchesItsDefinition) {
  constexpr int64_t kTokens = 45, kLength = 6, kStride = 2, kSize = 4, kWindow = 7, kCompressed = 20;
  nn::NSA nsa(5, 4, 6, {kLength, kStride, kSize, 5, kWindow});
  nsa.to(DType::f64);
  for (const auto& [name, weight] : nsa.parameters()) copy_(detach(weight), randn_like(weight) / 4);
  nsa.to(device());
  const Tensor x = leaf({1, kTokens, 5}, device()), q = leaf({1, 4, kTokens, 6}, device()),
               k = leaf({1, 2, kTokens, 6}, device()), v = leaf(k.shape(), device());
  const auto compressed = [&](const nn::Linear& map, const Tensor& tokens) {
    Tensors rows;
    for (int64_t i = 0; i < kCompressed; ++i)
      rows.push_back(
          matmul(to(map.weight, Device::cpu()), flatten(slice(tokens, 0, i * kStride, i * kStride + kLength))));
    return stack(rows);
  };
  const Tensor finished =
      pairs_where(kTokens, kCompressed, [](int64_t t, int64_t i) { return i * kStride + kLength - 1 <= t; });
  const Tensor near = pairs_where(kTokens, kTokens, [](int64_t t, int64_t j) { return j <= t && j > t - kWindow; });
  const Tensor gates = to(sigmoid(nsa.gates(select(x, 0, 0))), Device::cpu());
  Tensors heads;
  for (int64_t h = 0; h < 4; ++h) {
    const Tensor keys = head_of(k, h / 2), values = head_of(v, h / 2);
    const auto coarse = [&](int64_t head) {
      return dense_weights(head_of(q, head), compressed(nsa.compress_keys, keys), finished);
    };
    const std::vector<double> weights = (coarse(h) + coarse(h ^ 1)).to_vector<double>();
    const Tensor sees = best_blocks_by(kTokens, kSize, 5, [&](int64_t t, int64_t block) {
      double score = 0;
      for (int64_t i = 0; i < kCompressed; ++i) {
        const int64_t shared =
            std::min(i * kStride + kLength, (block + 1) * kSize) - std::max(i * kStride, block * kSize);
        score += weights[t * kCompressed + i] * static_cast<double>(std::max<int64_t>(shared, 0)) / kStride;
      }
      return block == 0 || block >= t / kSize - 1 ? kInf : score;
    });
    const auto gate = [&](int64_t branch) { return slice(gates, 1, 3 * h + branch, 3 * h + branch + 1); };
    heads.push_back(
        gate(0) * matmul(coarse(h), compressed(nsa.compress_values, values)) +
        matmul(gate(1) * dense_weights(head_of(q, h), keys, sees) + gate(2) * dense_weights(head_of(q, h), keys, near),
               values));
  }
  expect_same_with_gradients(nsa(x, q, k, v), unsqueeze(stack(heads), 0),
                             {x, q, k, v, nsa.compress_keys.weight, nsa.compress_values.weight, nsa.gates.weight});

  nn::NSA all(5, 4, 6, {kLength, kStride, kSize, 12, kWindow});
  all.to(DType::f64), all.to(device());
  copy_(detach(all.gates.bias), flatten(expand(constant({-99, 99, -99}, {3}, DType::f64), {4, 3})));
  EXPECT_CLOSE(all(x, q, k, v), attention(q, k, v, patterns::causal(kTokens)));
  EXPECT_REFUSED(nn::NSA(5, 4, 6, {.stride = 5}), "multiples of stride 5");
}

TEST_P(Selections, IndexerMatchesItsDefinition) {
  constexpr int64_t kTokens = 21;
  nn::DSAIndexer indexer(5, {.keys = 4, .heads = 12, .head_width = 3});
  indexer.to(DType::f64), indexer.to(device());
  const Tensor x = leaf({1, kTokens, 5}, device()), q = leaf({1, 4, kTokens, 6}, device()),
               k = leaf({1, 2, kTokens, 6}, device());
  const Tensor tokens = select(detach(x), 0, 0);
  const auto scores = [&] {
    Tensor total = zeros({}, x.options());
    for (int64_t j = 0; j < 12; ++j) {
      const Tensor products =
          matmul(slice(indexer.query(tokens), 1, 3 * j, 3 * j + 3), transpose(indexer.key(tokens), 0, 1));
      total = total + slice(indexer.head_weights(tokens), 1, j, j + 1) * relu(products / std::sqrt(3));
    }
    return to(total, Device::cpu());
  };
  const std::vector<double> values = scores().to_vector<double>();
  const Selection chosen = indexer(x);
  for (const int64_t count : {int64_t{4}, kTokens}) {
    const Tensor sees =
        best_blocks_by(kTokens, 1, count, [&](int64_t t, int64_t u) { return values[t * kTokens + u]; });
    if (count == 4) {
      EXPECT_TRUE(equal(on_host(flatten(to_dense(to_pattern(chosen, kTokens, kTokens)), 0, 2)), on_host(sees)));
    }
    Tensor target = zeros({}, DType::f64);
    for (int64_t h = 0; h < 4; ++h) target = target + detach(dense_weights(head_of(q, h), head_of(k, h / 2), sees)) / 4;
    const Tensor expected =
        sum(target * log(where(sees, target, 1) / where(sees, softmax(where(sees, scores(), -kInf)), 1)));
    const Tensor loss = indexer.loss(x, q, k, count == 4 ? std::optional(chosen) : std::nullopt, {Reduction::sum});
    expect_same_with_gradients(loss, expected, {indexer.query.weight, indexer.key.weight, indexer.head_weights.weight});
  }
  EXPECT_REFUSED(indexer.loss(x, q, k, nn::MoBA({4, 2}).select(slice(q, 1, 0, 1), slice(k, 1, 0, 1))),
                 "what the indexer");
  backward(indexer.loss(x, q, k));
  EXPECT_FALSE(x.grad().defined() || q.grad().defined() || k.grad().defined());
}

}  // namespace
}  // namespace lacuna::test
