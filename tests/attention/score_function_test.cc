// Users' score and product functions, against the same functions on dense float64 scores.

#include <cmath>
#include <random>

#include "lacuna/sparse/attention/route/control.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

constexpr int64_t kBatch = 2, kHeads = 2, kBuckets = 9;

/// A random call of attention. All follows from the seed. Its inputs are q, k, v and then tables.
class RandomCall {
 public:
  explicit RandomCall(int seed) : seed_(seed), kind_(static_cast<Kind>(seed % kKinds)) {
    std::mt19937 random(seed);
    const auto sometimes = [&] { return random() % 4 == 0; };
    const bool is_grid = kind_ == Kind::neighbours || kind_ == Kind::axial;
    dtype = std::array{DType::bf16, DType::f32, DType::f16, DType::f64}.at(seed / kKinds % 4);
    keys_ = is_grid ? 13 * 11 : kind_ == Kind::strays ? 520 : 150;
    queries_ = kind_ == Kind::rectangle ? 70 : kind_ == Kind::strays ? 130 : keys_;
    has_product_ = kind_ == Kind::graph || (kind_ == Kind::single_keys && sometimes());
    has_score_ = !has_product_ || seed / kKinds % 2 == 1;
    is_deterministic = sometimes(), has_cap_ = sometimes(), has_sinks_ = sometimes(), has_mask_ = sometimes();
    has_bias_ = !is_grid && sometimes(), dropout_ = !is_grid && sometimes() ? 0.2 : 0;
    const int64_t width = std::array{8, 20, 40, 72}.at(random() % (has_product_ ? 3 : 4)),
                  key_heads = sometimes() ? 1 : kHeads;
    Generator generator(seed);
    for (const Shape& shape : std::vector<Shape>{{kBatch, kHeads, queries_, width},
                                                 {kBatch, key_heads, keys_, width},
                                                 {kBatch, key_heads, keys_, 24},
                                                 {kBatch, kHeads, keys_},
                                                 {kHeads, queries_},
                                                 {kHeads},
                                                 {},
                                                 {kHeads, kBuckets},
                                                 {keys_},
                                                 {kHeads, width},
                                                 {keys_, width},
                                                 {queries_, keys_},
                                                 {kHeads}})
      inputs.push_back(to(to(randn(shape, generator, DType::f64), dtype), DType::f64));
    upstream = to(to(randn({kBatch, kHeads, queries_, 24}, generator, DType::f64), dtype), DType::f64);
    lists_ = randint(0, kind_ == Kind::single_keys ? keys_ : 6, {queries_, kind_ == Kind::single_keys ? 9 : 3},
                     generator, DType::i64);
    pattern_ = make_pattern(generator);
  }

  Tensor fused(const Tensors& x) const {
    const Device device = x[0].device();
    AttentionOptions options{.bias = has_bias_ ? x[kBias] : Tensor(),
                             .dropout = dropout_,
                             .mask = has_mask_ ? mask(device) : Tensor(),
                             .softcap = has_cap_ ? 3.0 : 0,
                             .sinks = has_sinks_ ? x[kSinks] : Tensor(),
                             .query_offset = keys_ - queries_};
    if (has_score_) options.score = [&](const Tensor& s, const AttentionPair& at) { return score(s, at, x); };
    if (has_product_)
      options.product = [&](const Tensor& q, const Tensor& k, const AttentionPair& at) { return product(q, k, at, x); };
    manual_seed(seed_);
    if (kind_ == Kind::blocks || kind_ == Kind::single_keys)
      return attention(x[0], x[1], x[2], selection(device), options);
    return attention(x[0], x[1], x[2], pattern_, options);
  }

  /// The result, and the scores.
  std::pair<Tensor, Tensor> dense(const Tensors& x) const {
    const AttentionPair at{reshape(arange(kBatch), {-1, 1, 1, 1}), reshape(arange(kHeads), {-1, 1, 1}),
                           reshape(arange(keys_ - queries_, keys_), {-1, 1}), arange(keys_)};
    Tensor s =
        has_product_ ? product(unsqueeze(x[0], -2), unsqueeze(x[1], -3), at, x) : matmul(x[0], transpose(x[1], -1, -2));
    s = s / std::sqrt(x[0].size(-1));
    if (has_cap_) s = 3 * tanh(s / 3);
    if (has_bias_) s = s + x[kBias];
    if (has_score_) s = score(s, at, x);
    const Tensor allowed = has_mask_ ? to_dense(pattern_) & mask(Device::cpu()) : to_dense(pattern_);
    const Tensor terms = where(allowed, exp(s), 0);
    const Tensor totals =
        sum(terms, -1, {.keepdim = true}) + (has_sinks_ ? exp(reshape(x[kSinks], {-1, 1, 1})) : tensor(1e-30));
    manual_seed(seed_);
    return {matmul(dropout(terms / totals, dropout_), x[2]), s};
  }

  DType dtype;
  bool is_deterministic;
  Tensors inputs;
  Tensor upstream;

 private:
  enum class Kind { window, rectangle, graph, neighbours, axial, blocks, single_keys, strays };
  static constexpr int kKinds = 8;
  enum { kByKey = 3, kByQuery, kByHead, kNumber, kByDistance, kPlaces, kDirections, kKeyVectors, kBias, kSinks };

  Selection selection(Device device) const {
    return Selection::blocks(to(lists_, device), {.block_size = kind_ == Kind::blocks ? 25 : 1});
  }
  Tensor mask(Device device) const { return ne(arange(keys_, {DType::i64, device}) % 7, 3); }

  Pattern make_pattern(Generator& generator) const {
    switch (kind_) {
      case Kind::window: return patterns::causal(keys_) & patterns::window(keys_, 140);
      case Kind::rectangle: return patterns::full(queries_, keys_);
      case Kind::graph: return patterns::random(queries_, keys_, 0.1, generator) | patterns::global(keys_, {2});
      case Kind::neighbours: return patterns::neighbourhood({13, 11}, 5);
      case Kind::axial: return patterns::axial({13, 11});
      case Kind::strays:
        return patterns::from_predicate(queries_, keys_,
                                        [](int64_t i, int64_t j) { return j < 64 || (i * 79 + j * j) % 397 == 0; });
      default: return to_pattern(selection(Device::cpu()), queries_, keys_);
    }
  }

  Tensor score(const Tensor& s, const AttentionPair& at, const Tensors& x) const {
    std::mt19937 random(seed_);
    const auto read = [&]() -> Tensor {
      const Tensor distance = at.query - at.key;
      switch (random() % 8) {
        case 0: return take(x[kByKey], {at.batch, at.head, at.key});
        case 1: return take(x[kByQuery], {at.head, at.query - static_cast<double>(keys_ - queries_)});
        case 2: return take(x[kByHead], {at.head});
        case 3: return x[kNumber] * s;
        case 4: return take(x[kByDistance], {at.head, clamp(floor_divide(distance, 3) + 4, 0, kBuckets - 1)});
        case 5: return take(x[kPlaces], {at.query}) - take(x[kPlaces], {at.key});
        case 6: return to(distance % 5, s.dtype()) / 4;
        default: return s;
      }
    };
    const auto term = [&](const auto& self, int depth) -> Tensor {
      if (depth == 0) return read();
      const Tensor a = self(self, depth - 1), b = random() % 2 == 0 ? read() : self(self, depth - 1);
      switch (random() % 8) {
        case 0: return a - b / 2;
        case 1: return tanh(a) * b;
        case 2: return sigmoid(a + b);
        case 3: return where(eq((at.query + at.key + at.head) % 3, 0), a, b);
        case 4: return a / (2 + b * b);
        case 5: return sqrt(1 + a * a) - exp(-b * b);
        case 6: return log1p(a * a) + sin(b);
        default: return leaky_relu(a, 0.3) + softplus(b) / 2;
      }
    };
    return s + term(term, 2) / 2;
  }

  Tensor product(const Tensor& q, const Tensor& k, const AttentionPair& at, const Tensors& x) const {
    switch (seed_ / kKinds % 3) {
      case 0: return sum(take(x[kDirections], {at.head}) * leaky_relu(q + k, 0.2), -1);
      case 1: return -sum(pow(q - k, 2), -1) / 4 + amax(q * k, -1);
      default: return sum(q * tanh(k + take(x[kKeyVectors], {at.key})), -1) * take(x[kByHead], {at.head});
    }
  }

  int seed_;
  Kind kind_;
  int64_t queries_, keys_;
  bool has_product_, has_score_, has_cap_, has_sinks_, has_mask_, has_bias_;
  double dropout_;
  Tensor lists_;
  Pattern pattern_ = patterns::full(1, 1);
};

double norm_of(const Tensor& x) { return std::sqrt(sum(pow(detach(x), 2)).item<double>()); }

Tensors leaves_of(const Tensors& values, DType dtype, Device device) {
  Tensors leaves;
  for (const Tensor& x : values) {
    const bool is_widened = leaves.size() >= 3 && element_size(dtype) == 2;
    leaves.push_back(detach(to(x, {is_widened ? DType::f32 : dtype, device})).requires_grad(true));
  }
  return leaves;
}

/// A table's gradient may cancel, but its error stays that of its `terms`.
void expect_near(const Tensors& found, const Tensors& expected, DType dtype, double terms) {
  const double tolerance = dtype == DType::f64   ? 1e-10
                           : dtype == DType::f32 ? 2e-5
                           : dtype == DType::f16 ? 2e-3
                                                 : 1.5e-2;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    EXPECT_LE(norm_of(to(found[i], {DType::f64, Device::cpu()}) - expected[i]),
              tolerance * (norm_of(expected[i]) + terms))
        << "for input " << i << " of " << expected.size();
  }
}

class RandomScores : public testing::TestWithParam<std::tuple<const char*, int>> {
 protected:
  void SetUp() override {
    if (std::get<0>(GetParam()) == std::string("cuda") && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  }
  void TearDown() override { set_deterministic(false); }

  static Device device() { return Device::parse(std::get<0>(GetParam())); }

  const RandomCall call{std::get<1>(GetParam())};
};

TEST_P(RandomScores, AgreeWithDenseMathsOnEveryRoute) {
  Tensors exact = leaves_of(call.inputs, DType::f64, Device::cpu());
  const auto [out, scores] = call.dense(exact);
  exact.push_back(scores);
  Tensors expected = grad(out, exact, {.seed = call.upstream});
  const double terms = norm_of(expected.back());
  expected.pop_back();

  set_deterministic(call.is_deterministic);
  const Tensors leaves = leaves_of(call.inputs, call.dtype, device());
  const Tensor upstream = to(call.upstream, {call.dtype, device()});
  detail::RouteControl control;
  call.fused(leaves);
  for (const detail::Route& route : std::vector(control.possible)) {
    SCOPED_TRACE(printed(route));
    control.forced = route;
    const Tensor result = call.fused(leaves);
    expect_near({result}, {out}, call.dtype, 0);
    const Tensors found = grad(result, leaves, {.seed = upstream});
    expect_near(found, expected, call.dtype, terms);
    if (!call.is_deterministic) continue;
    const Tensors again = grad(call.fused(leaves), leaves, {.seed = upstream});
    for (std::size_t i = 0; i < found.size(); ++i) EXPECT_TRUE(equal(again[i], found[i])) << "input " << i;
  }
}

TEST_P(RandomScores, HaveTheSecondDerivativesOfDenseMaths) {
  if (call.dtype != DType::f64) return SUCCEED();
  const auto second = [&](const Tensors& x, const Tensor& out) {
    Tensor total = zeros({}, out.options());
    for (const Tensor& first : grad(out, x, {.seed = to(call.upstream, out.device()), .create_graph = true}))
      total = total + sum(sin(first));
    return grad(total, x);
  };
  const Tensors exact = leaves_of(call.inputs, DType::f64, Device::cpu()),
                leaves = leaves_of(call.inputs, DType::f64, device());
  expect_near(second(leaves, call.fused(leaves)), second(exact, call.dense(exact).first), DType::f64, 100);
}

INSTANTIATE_TEST_SUITE_P(, RandomScores, testing::Combine(testing::Values("cpu", "cuda"), testing::Range(0, 32)),
                         [](const auto& each) {
                           return printed(std::get<1>(each.param), '_', std::get<0>(each.param));
                         });

LACUNA_DEVICE_SUITE(ScoreFunctions);

Tensor attend_with(const Tensor& q, const Pattern& pattern, const decltype(AttentionOptions::score)& score) {
  return attention(q, q, q, pattern, {.score = score});
}

TEST(ScoreFunctionOps, AreAllTheElementwiseOnes) {
  using T = const Tensor&;
#define LACUNA_OP(expression)                             \
  std::pair<const char*, std::function<Tensor(T, T, T)>>( \
      #expression,                                        \
      []([[maybe_unused]] T s, [[maybe_unused]] T w, [[maybe_unused]] T n) -> Tensor { return expression; })
  // s is the score, w a positive number that is learned, and n a whole number.
  const std::vector ops{
      LACUNA_OP(relu(s) + elu(s) + silu(s) + gelu(s) + gelu_tanh(s) + softplus(s) + leaky_relu(s) + sigmoid(s)),
      LACUNA_OP(abs(s) + sign(s) + floor(s) + round(s) + expm1(s / 4) + erf(s) + cos(s) + clamp(s, -1, 1)),
      LACUNA_OP(log(w) * s + rsqrt(w) + pow(w, s / 4) + pow(w, 1.5) + pow(s, 3) / 9 + 1 / w),
      LACUNA_OP(maximum(s, w) - minimum(s, w) + masked_fill(s, s > w, 2) + where(isfinite(s) & ~isnan(w), 1, s)),
      LACUNA_OP(to(to(s, DType::f32), DType::f64) * detach(w) + clone(s) + contiguous(w) + reshape(s, s.shape())),
      LACUNA_OP(s + zeros_like(s) + ones_like(w) * full_like(s, 2)),
      LACUNA_OP(s *
                to(clamp(n, -2, 3) + abs(n) + sign(n) + relu(-n) + maximum(n, 2 * n) - minimum(n, n * n), DType::f64) /
                99),
      LACUNA_OP(s * to(floor_divide(n, -3) + n % -4 + floor_divide(n * n, tensor(int64_t{5})) + n % 7, DType::f64) / 9),
      LACUNA_OP(s * to(to(n, DType::i32) * 3, DType::f64) / 30 + to((n >= 0) | ne(n, -2), DType::f64)),
      LACUNA_OP(s * to(to(floor(log(to(abs(n) + 1, DType::f64))), DType::i64) + n * 1e12 % 7, DType::f64) / 7),
      LACUNA_OP(where(n < -3, -kInf, s))};
#undef LACUNA_OP
  const Tensor q = randn({12, 8}, DType::f64).requires_grad(true),
               weights = (rand({12}, DType::f64) + 0.5).requires_grad(true);
  for (const auto& [name, op] : ops) {
    SCOPED_TRACE(name);
    const auto score = [&, own = op](T s, const AttentionPair& at) {
      return own(s, take(weights, {at.key}), at.query - at.key);
    };
    const Tensor dense = matmul(
        softmax(score(matmul(q, transpose(q, 0, 1)) / 3, {{}, {}, unsqueeze(arange(12), 1), arange(12)}), -1), q);
    Tensor fused;
    EXPECT_NO_THROW(fused = attention(q, q, q, {.scale = 1.0 / 3, .score = score}));
    if (!fused.defined()) continue;
    expect_near({fused}, {dense}, DType::f64, 0);
    expect_near(grad(fused, {q, weights}, {.seed = detach(q)}), grad(dense, {q, weights}, {.seed = detach(q)}),
                DType::f64, 1e4);
  }
}

/// A GPU has forms of its own for these, which link faster.
TEST_P(ScoreFunctions, DivideAndTakeRootsPowersAndSinesAsFloat64Does) {
  const Tensor q = randn({40, 8}, DType::f64), table = randn({40}, DType::f64);
  const auto results = [&](const TensorOptions& options) {
    const Tensor x = detach(to(q, options)).requires_grad(true), w = detach(to(table, options)).requires_grad(true);
    const auto score = [&](const Tensor& s, const AttentionPair& at) {
      const Tensor own = take(w, {at.key}), n = to(at.query * at.key, s.dtype());
      const Tensor steps = floor(n / 7) - 5 * floor(n / 35) + floor(sqrt(n * n)) - n + sin(n * 64);
      return steps / 4 + sin(s) * cos(own) + pow(own, to(at.query % 4, s.dtype())) / 8 +
             pow(2 + sigmoid(s), tanh(own)) / 4 + log1p(s * s) / (1 + sqrt(1 + own * own)) + rsqrt(2 + s * s);
    };
    const Tensor out = attention(x, x, x, {.kernel = AttentionKernel::rows, .score = score});
    Tensors all = grad(out, {x, w}, {.seed = detach(x)});
    all.push_back(out);
    return all;
  };
  expect_near(results({DType::f32, device()}), results(DType::f64), DType::f32, 0);
}

TEST_P(ScoreFunctions, RefuseABadIndexOnlyWhereItsPairExists) {
  const Tensor q = randn({70, 16}, device()), table = randn({8}, device());
  const auto by_distance = [&](const Tensor& s, const AttentionPair& at) {
    return s + take(table, {at.query - at.key});
  };
  const auto run = [&](int64_t radius, AttentionKernel kernel) {
    const Pattern recent = patterns::causal(70) & patterns::window(70, radius);
    return attention(q, q, q, recent, {.kernel = runnable(kernel, q), .score = by_distance}).to_vector<float>();
  };
  for (const AttentionKernel kernel : {AttentionKernel::rows, AttentionKernel::tiles32}) {
    EXPECT_NO_THROW(run(7, kernel));
    EXPECT_REFUSED(run(8, kernel), "take", "8");
  }
}

TEST_P(ScoreFunctions, RefuseWhatTheyCannotTrace) {
  const Tensor q = randn({9, 4}, device()), table = randn({9}, device());
  const Pattern all = patterns::full(9, 9);
  using At = const AttentionPair&;
  EXPECT_REFUSED(attend_with(q, all, [](const Tensor& s, At) { return s.item<float>() > 0 ? s : -s; }), "traced");
  EXPECT_REFUSED(attend_with(q, all, [&](const Tensor& s, At) { return s + table; }), "one pair", "take");
  EXPECT_REFUSED(attend_with(q, all, [](const Tensor&, At at) { return at.key; }), "must return", "f32");
  EXPECT_REFUSED(attend_with(q, all, [](const Tensor&, At) { return Tensor(); }), "undefined");
  const auto by_distance = [](const Tensor& s, At at) { return s - to(at.query - at.key, DType::f32); };
  EXPECT_REFUSED(attention(slice(q, 0, 0, 2), q, q, {.score = by_distance}), "query_offset");
  EXPECT_REFUSED(attention(q, q, q, {.product = [](const Tensor& a, const Tensor& b, At) { return a * b; }}),
                 "reduce it");
}

TEST_P(ScoreFunctions, IgnoreWhatHiddenPairsWouldGive) {
  // The logarithm is NaN above the diagonal.
  const Tensor q = randn({100, 16}, device()).requires_grad(true), slope = tensor(0.5F, device()).requires_grad(true);
  const auto run = [&](AttentionKernel kernel) {
    const auto score = [&](const Tensor& s, const AttentionPair& at) {
      return s * sqrt(to(at.query - at.key, DType::f32) + 0.5) - slope * log1p(to(at.query - at.key, DType::f32));
    };
    return grad(sum(sin(attention(q, q, q, patterns::causal(100), {.scale = 0.02, .kernel = kernel, .score = score}))),
                {q, slope});
  };
  const Tensors expected = run(AttentionKernel::rows), found = run(AttentionKernel::tiles32);
  for (const int i : {0, 1}) EXPECT_TRUE(allclose(found[i], expected[i], {.rtol = 1e-3, .atol = 1e-3})) << i;
}

TEST_P(ScoreFunctions, ReadWhatTheyCaptureAtEachCall) {
  const Tensor q = randn({40, 8}, device());
  const Pattern causal = patterns::causal(40);
  for (const double slope : {0.25, 0.5}) {
    const auto alibi = [&](const Tensor& s, const AttentionPair& at) {
      return s - slope * to(at.query - at.key, DType::f32);
    };
    EXPECT_CLOSE(attend_with(q, causal, alibi), attention(q, q, q, causal, {.alibi_slopes = constant({slope})}));
  }
}

TEST_P(ScoreFunctions, TakeMemoryThatFollowsTheLength) {
  const auto peak = [](int64_t length) {
    const Tensor q = randn({length, 16}, device()).requires_grad(true),
                 places = randn({length}, device()).requires_grad(true);
    const Pattern causal = patterns::causal(length);
    const auto step = [&] {
      const auto near = [&](const Tensor& s, const AttentionPair& at) {
        return s - abs(take(places, {at.query}) - take(places, {at.key}));
      };
      grad(sum(attend_with(q, causal, near)), {q, places});
    };
    step();
    const int64_t before = memory_stats(device()).allocated;
    reset_peak_memory(device());
    step();
    return memory_stats(device()).peak - before;
  };
  // A GPU's short rows are split among several blocks, each with a result of its own.
  for (const int64_t length : {400, 4000}) EXPECT_LE(peak(length), 16 * length * 16 * 4) << length;
}

TEST_P(ScoreFunctions, ServeALayerThatDecodes) {
  nn::MultiheadAttention layer(16, 2);
  layer.to(device());
  const Tensor x = randn({1, 12, 16}, device()), table = randn({2, 12}, device());
  const AttentionOptions options{
      .score = [&](const Tensor& s, const AttentionPair& at) { return s + take(table, {at.head, at.query - at.key}); }};
  const NoGrad unrecorded;
  const Tensor whole = layer(x, patterns::causal(12), options);
  nn::KVCache cache;
  layer(slice(x, 1, 0, 9), patterns::causal(9), options, &cache);
  EXPECT_CLOSE(layer(slice(x, 1, 9, 12), patterns::rectangular::causal(3, 12), options, &cache),
               slice(whole, 1, 9, 12));
}

}  // namespace
}  // namespace lacuna::test
