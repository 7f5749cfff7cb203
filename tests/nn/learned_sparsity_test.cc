// MoBA, NSA and DSA against dense definitions. decoding_test.cc has their caches.

#include <cmath>
#include <numeric>

#include "tests/support/dense_attention.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(LearnedSparsity);

Tensor on_host(const Tensor& x) { return to(detach(x), {DType::f64, Device::cpu()}); }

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

/// Head h of the only sample, on the CPU, with its gradient.
Tensor head_of(const Tensor& x, int64_t h) { return to(select(select(x, 0, 0), 0, h), Device::cpu()); }

TEST_P(LearnedSparsity, ChoosesAnewInAReplay) {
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

TEST_P(LearnedSparsity, MoBAMatchesItsDefinition) {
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

TEST_P(LearnedSparsity, NSAMatchesItsDefinition) {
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

TEST_P(LearnedSparsity, IndexerMatchesItsDefinition) {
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

void randomise(nn::Module& module, Device device) {
  module.to(DType::f64);
  for (const auto& [name, weight] : module.parameters()) copy_(detach(weight), randn_like(weight) / 3);
  module.to(device);
}

Tensors weights_of(const nn::Module& module) {
  Tensors weights;
  for (const auto& [name, weight] : module.parameters()) weights.push_back(weight);
  return weights;
}

/// The summaries take several steps of the kernel, and some blocks' terms lie in two of them.
TEST_P(LearnedSparsity, NSAChoosesItsDefinitionsBlocksInEveryDtype) {
  constexpr int64_t kTokens = 1400, kAsked = 40, kLength = 6, kStride = 2, kSize = 10, kCompressed = 698, kBlocks = 140;
  const Tensor starts = arange(0, kCompressed * kStride, kStride, DType::f64),
               blocks = unsqueeze(arange(0, kTokens, kSize, DType::f64), 1);
  const Tensor shared = relu(minimum(starts + kLength, blocks + kSize) - maximum(starts, blocks));
  const Tensor positions = unsqueeze(arange(kTokens - kAsked, kTokens, 1, DType::f64), 1);
  for (const DType dtype : kFloats) {
    const Tensor q = to(randn({1, 4, kAsked, 8}), dtype), k = 1.5 * to(randint(-2, 3, {1, 1, kTokens, 8}), DType::f64);
    const Tensor means =
        matmul(to(abs(unsqueeze(starts, 1) + 2.5 - arange(kTokens, DType::f64)) < 3, DType::f64), k) / kLength;
    const Tensor weights = sum(dense_weights(on_host(q), means, starts + (kLength - 1) <= positions), {0, 1});
    const Tensor back = floor(positions / kSize) - arange(kBlocks, DType::f64);
    const Tensor scores =
        where(back < 0, -1, where((back < 2) | eq(arange(kBlocks), 0), 1e3, matmul(weights, transpose(shared, 0, 1))));
    nn::NSA own(5, 4, 8, {kLength, kStride, kSize, 9, 7});
    own.to(dtype == DType::f64 ? dtype : DType::f32), own.to(device());
    const Tensor chosen = to(own.select(to(q, device()), to(k, {dtype, device()})).indices()[0][0], Device::cpu());
    const Tensor found = sort(gather(scores, 1, chosen), {.descending = true}).values;
    EXPECT_LT(amax(abs(found / topk(scores, 9).values - 1)).item<double>(), dtype == DType::bf16 ? 0.02 : 0.002)
        << dtype;
  }
}

TEST_P(LearnedSparsity, NSATakesEachBranchsOwnKeys) {
  nn::NSA nsa(5, 2, 4, {4, 2, 4, 4, 3, 6});
  const Tensor x = randn({1, 21, 5}, {DType::f64, device()}), q = leaf({1, 2, 21, 4}, device());
  Tensors own;
  for (int i = 0; i < 6; ++i) own.push_back(leaf({1, 1, 21, 4}, device()));
  nsa.to(DType::f64), nsa.to(device());
  nn::NSA linear(5, 2, 4, {4, 2, 4, 4, 3});
  linear.to(DType::f64), linear.to(device());
  linear.gates.load(nsa.gates.state_dict());
  EXPECT_CLOSE(nsa(x, q, own[0], own[1]), linear(x, q, own[0], own[1]));

  randomise(nsa, device());
  const auto compressed = [&](const nn::Linear& map, const nn::MLP& mlp, const Tensor& tokens) {
    Tensors rows;
    for (int64_t first = 0; first + 4 <= 21; first += 2) rows.push_back(flatten(slice(tokens, 2, first, first + 4), 2));
    return map(stack(rows, 2)) + mlp(stack(rows, 2));
  };
  const Tensor tokens = unsqueeze(arange(21, {DType::i64, device()}), 1), keys = transpose(tokens, 0, 1);
  const Tensor gates = transpose(reshape(sigmoid(nsa.gates(x)), {1, 21, 2, 3}), 1, 2);
  const auto branch = [&](int which, const Tensor& k, const Tensor& v, const Tensor& sees) {
    return slice(gates, 3, which, which + 1) * matmul(dense_weights(q, k, sees), v);
  };
  if (!nsa.key_mlp || !nsa.value_mlp) FAIL() << "hidden_features made no MLPs";
  const Tensor expected =
      branch(0, compressed(nsa.compress_keys, *nsa.key_mlp, own[0]),
             compressed(nsa.compress_values, *nsa.value_mlp, own[3]), 2 * slice(keys, 1, 0, 9) + 3 <= tokens) +
      branch(1, own[1], own[4], to_dense(to_pattern(nsa.select(q, own[0]), 21, 21))) +
      branch(2, own[2], own[5], (keys <= tokens) & (keys > tokens - 3));
  Tensors inputs = weights_of(nsa);
  inputs.insert(inputs.end(), own.begin(), own.end());
  // A bias of all the compressed keys changes no weight.
  std::erase_if(inputs, [&](const Tensor& each) { return each.data_ptr() == nsa.key_mlp->fc2.bias.data_ptr(); });
  expect_same_with_gradients(nsa(x, q, {own[0], own[1], own[2]}, {own[3], own[4], own[5]}), expected, inputs);
}

/// The paper's indexer, as dense scores [B, M, M].
Tensor paper_scores(const nn::DSAIndexer& indexer, const Tensor& x, int64_t heads, int64_t turned) {
  const nn::Rotary rotary(arange(x.size(1), x.options()), turned);
  const Tensor queries = rotary(transpose(reshape(indexer.query(x), {x.size(0), x.size(1), heads, -1}), 1, 2));
  if (!indexer.key_norm) throw Error("the paper's indexer has a norm on its keys");
  const Tensor keys = rotary(unsqueeze((*indexer.key_norm)(indexer.key(x)), 1));
  const Tensor terms = relu(matmul(queries, transpose(keys, 2, 3)) / std::sqrt(keys.size(3)));
  return sum(terms * unsqueeze(transpose(indexer.head_weights(x), 1, 2), 3), 1);
}

TEST_P(LearnedSparsity, TheIndexersLossIsItsDefinitionInEveryDtype) {
  constexpr int64_t kTokens = 150;
  for (int trial = 0; trial < 12; ++trial) {
    const DType dtype = kFloats[trial % 4];
    const int heads = std::array{3, 18, 1}[trial / 4], width = std::array{20, 32, 136}[trial / 4];
    SCOPED_TRACE(printed(dtype, " with ", heads, " heads"));
    const nn::DSAIndexerOptions options{std::array{70, 200, 9}[trial / 4], heads, width, 10, true};
    nn::DSAIndexer exact(12, options), indexer(12, options);
    indexer.load(exact.state_dict());
    exact.to(DType::f64), indexer.to(dtype == DType::f64 ? dtype : DType::f32), indexer.to(device());
    const auto draw = [&](const Shape& shape) { return to(randn(shape), {dtype, device()}); };
    const Tensor x = draw({2, kTokens, 12}), q = draw({2, 2 * heads, kTokens, 40}), k = draw({2, 2, kTokens, 40});
    const Selection chosen = indexer(x);
    const Tensor sees = to(to_dense(to_pattern(chosen, kTokens, kTokens)), Device::cpu());
    const Tensor target = mean(dense_weights(on_host(q), repeat_interleave(on_host(k), heads, 1), sees), 1);
    const Tensor guess = softmax(where(squeeze(sees, 1), paper_scores(exact, on_host(x), heads, 10), -kInf));
    const Tensor expected = sum(target * log(where(target > 0, target, 1) / where(target > 0, guess, 1)), -1),
                 seed = randn_like(expected);
    const Tensors wanted = grad(expected, weights_of(exact), {.seed = seed});
    for (const bool is_deterministic : {false, true}) {
      set_deterministic(is_deterministic);
      const Tensor found = indexer.loss(x, q, k, chosen, {Reduction::none});
      const Tensors gradients = grad(found, weights_of(indexer), {.seed = to(seed, found.options())});
      set_deterministic(false);
      // Rounding moves some products across the relu's corner.
      const double tolerance = std::array{1e-9, 1e-3, 0.04, 0.12}[trial % 4];
      const auto error = [](const Tensor& a, const Tensor& b) {
        return std::sqrt((sum(pow(on_host(a) - b, 2)) / sum(pow(b, 2))).item<double>());
      };
      EXPECT_LT(error(found, detach(expected)), tolerance / 10);
      for (std::size_t i = 0; i < wanted.size(); ++i) EXPECT_LT(error(gradients[i], wanted[i]), tolerance) << i;
    }
  }
}

TEST_P(LearnedSparsity, TheIndexersLossAgreesWithFiniteDifferencesTwice) {
  nn::DSAIndexer indexer(3, {4, 2, 4, 2, true});
  randomise(indexer, device());
  const Tensor x = detach(leaf({1, 9, 3}, device())), q = detach(leaf({1, 2, 9, 4}, device())), seed = x[0];
  const Tensor ends = arange(1, 10, 1, {DType::i64, device()});
  const Selection chosen = indexer(x, Selection::ranges(full_like(ends, 2), ends));
  const Tensor weight = indexer.query.weight, direction = randn_like(weight);
  const auto loss = [&] { return sum(indexer.loss(x, q, q, chosen, {Reduction::none})[0] * select(seed, 1, 0)); };
  const auto slope = [&] { return sum(grad(loss(), {weight}, {.create_graph = true})[0] * direction); };
  for (const auto& f : std::array<std::function<Tensor()>, 2>{loss, slope}) {
    const double found = sum(grad(f(), {weight})[0] * direction).item<double>();
    const auto moved = [&](double step) {
      copy_(detach(weight), detach(weight) + step * direction);
      return f().item<double>();
    };
    const double after = moved(1e-6), before = moved(-2e-6);
    EXPECT_NEAR(found, (after - before) / 2e-6, 1e-6 * std::abs(found));
  }
}

TEST_P(LearnedSparsity, TheIndexersLossCopiesNoKeys) {
  nn::DSAIndexer indexer(16);
  indexer.to(device());
  const Tensor x = randn({1, 1024, 16}, device()), q = randn({1, 8, 1024, 64}, device());
  const Selection chosen = indexer(x);
  const int64_t before = memory_stats(device()).allocated;
  reset_peak_memory(device());
  backward(indexer.loss(x, q, q, chosen));
  EXPECT_LT(memory_stats(device()).peak - before, 3 * 1024 * 2048 * 4);
}

TEST_P(LearnedSparsity, AnIndexerWithPositionsLearnsToFindThePreviousToken) {
  manual_seed(3);
  constexpr int64_t kTokens = 24;
  nn::DSAIndexer indexer(4, {.keys = 1, .heads = 4, .head_width = 16, .rotary_width = 16, .key_norm = true});
  indexer.to(device());
  const Tensor k = reshape(eye(kTokens, device()), {1, 1, kTokens, kTokens}), q = 50 * roll(k, 1, 2);
  const auto tokens = [&] { return 1 + randn({1, kTokens, 4}, device()) / 8; };
  nn::AdamW optimizer(indexer.parameters(), {.learning_rate = 0.01});
  for (int step = 0; step < 400; ++step)
    optimizer.zero_grad(), backward(indexer.loss(tokens(), q, k)), optimizer.step();
  EXPECT_EQ(indexer(tokens()).indices().to_vector<int64_t>(), relu(arange(kTokens) - 1).to_vector<int64_t>());
}

/// The three side by side, and last the indexer's two losses.
struct Methods {
  explicit Methods(Device device) { randomise(nsa, device), randomise(indexer, device); }

  /// The tokens' channels are x, and two heads each of q, k and v.
  Tensor operator()(const Tensor& tokens, const AttentionStructure& within, int64_t asked = 0) const {
    const std::vector<Tensor> parts = split(transpose(reshape(tokens, {tokens.size(0), -1, 8, 4}), 1, 2), 2, 1);
    const Tensor x = flatten(transpose(parts[0], 1, 2), 2), &q = parts[1], &k = parts[2], &v = parts[3];
    const auto last = [&](const Tensor& all) { return asked == 0 ? all : slice(all, -2, -asked, all.size(-2)); };
    Tensors results{moba(last(q), k, v, within), nsa(last(x), last(q), k, v, within)};
    if (asked > 0) return cat(results, -1);
    const Selection chosen = indexer(x, within);
    results.push_back(attention(q, k, v, chosen));
    const auto dense = within.selection() != nullptr ? std::optional(*within.selection()) : std::nullopt;
    for (const std::optional<Selection>& pairs : {std::optional(chosen), dense})
      results.push_back(
          expand(reshape(indexer.loss(x, q, k, pairs, {Reduction::none}), {x.size(0), 1, -1, 1}), q.shape()));
    return cat(results, -1);
  }

  nn::MoBA moba{{4, 3}};
  nn::NSA nsa{8, 2, 4, {4, 2, 4, 5, 3}};
  nn::DSAIndexer indexer{8, {5, 8, 4, 2, true}};
};

TEST_P(LearnedSparsity, APackedOrPaddedSampleGivesWhatItGivesAlone) {
  manual_seed(7);
  const Methods methods(device());
  constexpr int64_t kTokens = 90;
  for (int trial = 0; trial < 6; ++trial) {
    const Tensor tokens = leaf({2, kTokens, 32}, device());
    std::vector<int64_t> begins, ends;
    Tensors alone;
    for (int64_t at = 0; at < 2 * kTokens;) {
      const int64_t first = at % kTokens,
                    length = std::min(1 + randint(0, 6 + 12 * trial, {}).item<int64_t>(), kTokens - first);
      const bool is_padding = rand({}).item<float>() < 0.25;
      const Tensor own = unsqueeze(tokens[at / kTokens][{first, first + length}], 0);
      alone.push_back(is_padding ? zeros({1, 2, length, 20}, tokens.options())
                                 : methods(own, patterns::causal(length)));
      for (int64_t i = 0; i < length; ++i, ++at)
        begins.push_back(is_padding ? 200 : first), ends.push_back(first + i + 1);
    }
    const Selection ranges = Selection::ranges(tensor(begins, {2, 1, kTokens}), tensor(ends, {2, 1, kTokens}));
    const Tensor expected = transpose(reshape(cat(alone, 2), {2, 2, kTokens, 20}), 0, 1);
    Tensors inputs = weights_of(methods.nsa);
    inputs.insert(inputs.end(), {tokens, methods.indexer.query.weight, methods.indexer.key.weight});
    EXPECT_CLOSE(slice(methods(tokens, to_pattern(ranges, kTokens, kTokens)), 3, 0, 16), slice(expected, 3, 0, 16));
    expect_same_with_gradients(methods(tokens, ranges), expected, inputs);
  }
}

TEST_P(LearnedSparsity, PaddingHasNoEffectEvenInDecoding) {
  const Methods methods(device());
  const Tensor text = detach(leaf({1, 33, 32}, device())), ends = arange(1, 41);
  const Tensor alone = methods(text, patterns::causal(33));
  const auto after = [&](const Tensor& last) { return Selection::ranges(full_like(last, 7), last); };
  EXPECT_CLOSE(slice(slice(methods(pad(text, {0, 0, 7, 0}, kNaN), after(ends)), 2, 7, 40), 3, 0, 16),
               slice(alone, 3, 0, 16));
  EXPECT_CLOSE(methods(pad(text, {0, 0, 7, 0}, kNaN), after(ends[{37, 40}]), 3),
               slice(slice(alone, 2, 30, 33), 3, 0, 8));
  const Selection before = Selection::ranges(zeros_like(ends), clamp(ends, 0, 33));
  EXPECT_CLOSE(slice(slice(methods(pad(text, {0, 0, 0, 7}, kNaN), before), 2, 0, 33), 3, 0, 16),
               slice(alone, 3, 0, 16));
}

TEST_P(LearnedSparsity, RefusesWhatIsNotDocuments) {
  const Tensor q = randn({1, 2, 20, 4}, device()), ends = arange(1, 21);
  const auto run = [&](const AttentionStructure& within) {
    return nn::MoBA({4, 2})(q, q, q, within).to_vector<float>();
  };
  EXPECT_REFUSED(run(Selection::ranges(ends - 6, ends)), "start of its token's document");
  EXPECT_REFUSED(run(Selection::ranges(zeros_like(ends), ends + 1)), "start of its token's document");
  EXPECT_REFUSED(run(patterns::causal(20) & patterns::window(20, 5)), "start of its token's document");
  EXPECT_REFUSED(run(patterns::full(20, 20)), "causal");
  EXPECT_REFUSED(run(patterns::causal(21)), "[21, 21]", "[20, 20]");
  EXPECT_REFUSED(run(EveryPair()), "causal");
  EXPECT_REFUSED(run(Selection::ranges(zeros({1, 2, 1}, DType::i64), ends)), "heads share");
  EXPECT_REFUSED(nn::DSAIndexer(4, {.rotary_width = 34}), "rotary_width");
  EXPECT_REFUSED(nn::NSA(5, 4, 6, {.stride = 1, .block_size = 1024}), "768 strides");
}

TEST_P(LearnedSparsity, PlugsIntoABlock) {
  nn::TransformerBlock block(16, 4, {.kv_heads = 2});
  block.to(DType::f64), block.to(device());
  const Tensor x = randn({2, 30, 16}, {DType::f64, device()});
  const Pattern documents = patterns::causal(30) & patterns::documents({11, 19}), causal = patterns::causal(30);
  const Tensor dense = block(x, documents);
  nn::MoBAOptions options{4, 5};
  block.self_attn.custom_attention = [&](const Tensor&, const Tensor& q, const Tensor& k, const Tensor& v,
                                         const AttentionStructure& within) {
    return nn::MoBA(options)(q, k, v, within);
  };
  EXPECT_CLOSE(block(x, documents), dense);
  options.blocks = 2;
  EXPECT_FALSE(allclose(block(x, documents), dense));

  const NoGrad unrecorded;
  nn::KVCache growing, fixed(30, device());
  block(slice(x, 1, 0, 27), patterns::causal(27), &growing);
  EXPECT_CLOSE(block(slice(x, 1, 27, 30), patterns::rectangular::causal(3, 30), &growing),
               slice(block(x, causal), 1, 27, 30));
  EXPECT_REFUSED(block(x, causal, &fixed), "fixed capacity");
  EXPECT_REFUSED(block(x, causal, {.softcap = 5}), "options");
  block.self_attn.custom_attention = [](const Tensor&, const Tensor&, const Tensor& k, const Tensor&,
                                        const AttentionStructure&) { return k; };
  EXPECT_REFUSED(block(x, causal), "returned shape");
}

}  // namespace
}  // namespace lacuna::test
