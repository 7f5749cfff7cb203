// What a pattern, a mask or a selection hides has no effect, whatever it holds, on every route.

#include <optional>
#include <variant>

#include "lacuna/sparse/attention/route/control.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(HiddenPairs);

int64_t below(int64_t count) { return randint(0, count, {}).item<int64_t>(); }
Tensor somewhere(const Shape& shape, double share) { return rand(shape) < share; }

/// x with NaN, infinities or the largest numbers at these places.
Tensor spoiled(const Tensor& x, const Tensor& places) {
  const double largest = x.dtype() == DType::f16 ? 65504 : 3e38;
  const Tensor kinds = tensor({kNaN, kInf, -kInf, largest, -largest});
  const int64_t first = below(5);
  const Tensor junk = index_select(kinds, 0, randint(first, first + 1 + below(5 - first), {x.numel()}));
  return where(to(places, x.device()), to(reshape(junk, x.shape()), x.options()), x);
}

/// Compares them apart from these places. What is left may be no more than terms that cancel.
testing::AssertionResult are_alike(const Tensor& found, const Tensor& expected, const Tensor& excused, double terms) {
  const Tensor places = to(excused, found.device());
  return is_close(where(places, 0, found), where(places, 0, expected).to_vector<double>(), tolerance_of(found.dtype()),
                  terms);
}

/// A random call, whose inputs are q, k, v and the tables that it learns.
struct Trial {
  static constexpr int64_t kBatch = 2, kHeads = 2;

  Trial(int number, TensorOptions type) : key_heads(1 + below(2)), rows(70 + below(90)), keys(rows + 3 * below(2)) {
    const int64_t width = std::array{16, 64, 128, 40, 160}.at(number % (type.device.is_cuda() ? 5 : 2));
    choose_pairs(number % 6);
    if (below(2) == 0) {
      const Tensor mask = below(2) == 0
                              ? somewhere({kBatch, 1, 1, keys}, 0.8)
                              : somewhere({kBatch, 1, rows, 1}, 0.9) & somewhere({kBatch, 1, rows, keys}, 0.8);
      visible = visible & mask;
      options.mask = to(mask, type.device);
    }
    inputs = {randn({kBatch, kHeads, rows, width}, type), randn({kBatch, key_heads, keys, width}, type),
              randn({kBatch, key_heads, keys, width}, type)};
    upstream = randn_like(inputs[0]);
    const auto learn = [&](Tensor AttentionOptions::* table, const Tensor& values) {
      tables.push_back(table), inputs.push_back(values);
    };
    const int64_t option = number / 2 % 9;
    if (option == 1 || option == 7) options.softcap = 3;
    if (option == 2 || option == 7) options.dropout = 0.2;
    if (option == 3 || option == 7) learn(&AttentionOptions::bias, randn({1, kHeads, rows, keys}, type));
    if (option == 4) learn(&AttentionOptions::bias, randn({kBatch, 1, 1, keys}, type));
    if (option == 5 || option == 7) learn(&AttentionOptions::relative_bias, randn({kHeads, 9}, type));
    if (option == 6) learn(&AttentionOptions::alibi_slopes, rand({kHeads}, type) / 16);
  }

  /// The first two keys and the last query have no pairs, or nearly none.
  void choose_pairs(int kind) {
    const Tensor i = unsqueeze(arange(rows), 1), j = arange(keys), is_causal = j <= i + double(keys - rows);
    const Tensor has_pairs = (j >= 2) & (i < double(rows - 1));
    if (kind == 0) pairs = Pattern::from_dense(is_causal & has_pairs);
    if (kind == 1) pairs = Pattern::from_dense((((i < 64) & (j < 64)) | somewhere({rows, keys}, 0.003)) & has_pairs);
    if (kind == 2) pairs = Pattern::from_dense(somewhere({1, kHeads, rows, keys}, 0.3) & has_pairs);
    if (kind == 3) pairs = Selection::ranges(clamp(arange(rows) - 40, 2, 50), clamp(arange(rows), 0, 60));
    if (kind == 4) pairs = Selection::blocks(randint(-1, 3, {rows, 2}), {.block_size = 20, .causal = true});
    if (kind == 5) pairs = Selection::blocks(zeros({(rows + 63) / 64, 1}, DType::i64), {64, 64, true});
    const Pattern pattern = kind < 3 ? std::get<Pattern>(pairs) : to_pattern(std::get<Selection>(pairs), rows, keys);
    visible = expand(to_dense(pattern), {kBatch, kHeads, rows, keys});
  }

  /// The output, and then the inputs' gradients.
  Tensors run(const Tensors& given, const Tensor& seed, bool by_definition = false) const {
    Tensors leaves;
    for (const Tensor& x : given) leaves.push_back(clone(x).requires_grad(true));
    AttentionOptions own = options;
    for (std::size_t i = 0; i < tables.size(); ++i) own.*tables[i] = leaves[3 + i];
    manual_seed(7);
    const Tensor out =
        std::visit([&](const auto& each) { return attention(leaves[0], leaves[1], leaves[2], each, own); }, pairs);
    Tensors results = grad(out, leaves, {.seed = seed, .create_graph = by_definition});
    results.insert(results.begin(), out);
    return results;
  }

  /// [B, Hk, N, 1]: whether any of these queries, [B, H, M, 1], sees a key.
  Tensor keys_seen_by(const Tensor& queries) const {
    return unsqueeze(any(reshape(visible & queries, {kBatch, key_heads, -1, keys}), 2), -1);
  }

  int64_t key_heads, rows, keys;
  std::variant<Pattern, Selection> pairs = patterns::full(1, 1);
  Tensor visible, upstream;
  Tensors inputs;
  AttentionOptions options;
  std::vector<Tensor AttentionOptions::*> tables;
};

/// The trial's inputs with junk in all that no pair reads. If `is_seen`, some is in a late key and a query too, and
/// only what depends on those may change.
struct Spoiled {
  Spoiled(const Trial& t, bool is_seen) : inputs(t.inputs) {
    const Tensor has_keys = unsqueeze(any(t.visible, -1), -1);
    Tensor bad_queries = ~has_keys, bad_keys = ~t.keys_seen_by(has_keys);
    if (is_seen) {
      bad_queries = bad_queries | unsqueeze(eq(arange(t.rows), double(below(20))), 1);
      bad_keys = bad_keys | unsqueeze(eq(arange(t.keys), double(45 + below(19))), 1);
    }
    const Tensor by_head = transpose(expand(bad_keys, {Trial::kBatch, Trial::kHeads, t.keys, 1}), -1, -2);
    changed_queries = (bad_queries & has_keys) | unsqueeze(any(t.visible & by_head, -1), -1);
    changed_keys = t.keys_seen_by(changed_queries);
    // Junk in one of them alone must be noticed too.
    const int64_t only = below(6);
    for (int64_t i = 0; i < 3; ++i) {
      if (only == i || only > 3) inputs[i] = spoiled(inputs[i], i == 0 ? bad_queries : bad_keys);
    }
    upstream = only >= 3 ? spoiled(t.upstream, bad_queries) : t.upstream;
    if (!t.tables.empty() && t.tables[0] == &AttentionOptions::bias) {
      const Dims shared = inputs[3].size(0) == 1 ? Dims{0} : Dims{1, 2};
      inputs[3] = spoiled(inputs[3], ~any(t.visible, shared, {.keepdim = true}));
    }
    compared = is_seen ? 4 : inputs.size() + 1;
  }

  void expect_no_effect(const Trial& trial, bool by_definition = false) const {
    const Tensors expected = trial.run(trial.inputs, trial.upstream, by_definition),
                  found = trial.run(inputs, upstream, by_definition);
    for (std::size_t i = 0; i < compared; ++i) {
      const Tensor excused = i < 2 ? changed_queries : i < 4 ? changed_keys : tensor(false);
      EXPECT_TRUE(are_alike(found[i], expected[i], excused, i < 4 ? 1 : 8)) << "result " << i;
    }
  }

  Tensors inputs;
  Tensor upstream, changed_queries, changed_keys;
  std::size_t compared;
};

TEST_P(HiddenPairs, HaveNoEffectOnAttention) {
  for (int number = 0; number < (device().is_cuda() ? 270 : 36); ++number) {
    manual_seed(number);
    const DType dtype = std::array{DType::bf16, DType::f32, DType::f16, DType::bf16, DType::f64}.at(below(5));
    const Trial trial(number + number / 18, {dtype, device()});
    const Spoiled junk(trial, below(3) == 0);
    SCOPED_TRACE(printed("trial ", number, " in ", dtype));
    detail::RouteControl control;
    junk.expect_no_effect(trial, true);
    for (const detail::Route& route : std::vector(control.possible)) {
      SCOPED_TRACE(printed(route));
      control.forced = route;
      junk.expect_no_effect(trial);
    }
  }
}

TEST_P(HiddenPairs, AreMendedInEveryReplay) {
  const Tensor q = randn({2, 2, 100, 64}, {DType::bf16, device()}), v = clone(q);
  const Tensor is_real = arange(100, {DType::i64, device()}) < 90;
  CapturedStep step(device(), [&] { return attention(q, q, v, {.mask = is_real}); });
  const Tensor expected = step();
  for (const double padding : {1.0, kNaN, kNaN, 1.0, 1.0, kInf}) {
    fill_(slice(v, 2, 90, 100), padding);
    EXPECT_CLOSE(step(), expected);
  }
}

TEST_P(HiddenPairs, HaveNoEffectOnTheWeightsOrTheEvoformer) {
  const Tensor is_real = arange(40, {DType::i64, device()}) < 33, is_padding = unsqueeze(~is_real, 1);
  const Tensor q = randn({1, 3, 40, 16}, {DType::bf16, device()}).requires_grad(true), k = randn_like(q);
  const Tensor pair = randn({1, 1, 1, 40, 40}, q.options()).requires_grad(true), seed = randn_like(q);
  const auto results = [&](const Tensor& keys) {
    const Tensor weights = to_dense(attention_weights(q, keys, patterns::causal(40), {.mask = is_real}));
    const Tensor by_head = unsqueeze(keys, 3);
    const Tensor out = evoformer_attention(unsqueeze(q, 3), by_head, by_head, {.mask = is_real, .pair = pair});
    const Tensors gradients = grad(out, {q, pair}, {.seed = unsqueeze(seed, 3)});
    return Tensors{weights, grad(sum(weights * weights), {q})[0], out, gradients[0], gradients[1]};
  };
  const Tensors expected = results(k), found = results(where(is_padding, kNaN, k));
  for (std::size_t i = 0; i < expected.size(); ++i) EXPECT_CLOSE(found[i], expected[i]) << "result " << i;
}

TEST_P(HiddenPairs, HaveNoEffectOnTheEvoformersLayers) {
  const Tensor is_real = arange(7, {DType::i64, device()}) < 5;
  const Tensor mask = unsqueeze(unsqueeze(is_real, 1) & is_real, 0), clean = randn({1, 7, 7, 8}, device());
  const auto expect_no_effect = [&](auto&& layer, const auto& call) {
    layer.to(device());
    Tensors weights;
    for (const auto& [name, weight] : layer.parameters()) weights.push_back(weight);
    const auto results = [&](const Tensor& x) {
      const Tensor out = call(layer, x);
      return Tensors{out, grad(sum(out * out), weights)[0]};
    };
    const Tensors expected = results(clean), found = results(spoiled(clean, ~unsqueeze(mask, -1)));
    for (int i = 0; i < 2; ++i) EXPECT_CLOSE(found[i], expected[i]) << layer;
  };
  const auto plainly = [&](const auto& layer, const Tensor& x) { return layer(x, mask); };
  expect_no_effect(nn::MSARowAttention(8, 8, 2, 4),
                   [&](const auto& layer, const Tensor& x) { return layer(x, x, mask); });
  expect_no_effect(nn::MSAColumnAttention(8, 2, 4), plainly);
  expect_no_effect(nn::TriangleAttention(8, 2, 4, nn::TriangleNode::ending), plainly);
  expect_no_effect(nn::TriangleMultiplication(8, 4, nn::TriangleEdges::outgoing), plainly);
  expect_no_effect(nn::OuterProductMean(8, 8, 4), plainly);
}

TEST_P(HiddenPairs, HaveNoEffectOnProducts) {
  for (int number = 0; number < 12; ++number) {
    const TensorOptions type(kFloats.at(number % 4), device());
    const int64_t rows = 60 + below(70), columns = 60 + below(70), width = 8 + 24 * below(4);
    const Tensor has_row = somewhere({rows, 1}, 0.9), has_column = somewhere({columns, 1}, 0.9);
    const Pattern pattern =
        Pattern::from_dense(somewhere({rows, columns}, 0.9) & has_row & transpose(has_column, 0, 1));
    const Tensors clean{randn({2, rows, width}, type), randn({2, columns, width}, type),
                        randn({2, columns, width}, type), randn({2, rows, width}, type)};
    Tensors junk;
    for (int i = 0; i < 4; ++i) junk.push_back(spoiled(clean[i], ~(i % 3 == 0 ? has_row : has_column)));
    const auto expect_no_effect = [&](const auto& pairs, ProductKernel wanted) {
      const ProductOptions options{runnable(wanted, clean[0], pattern)};
      const auto results = [&](const Tensors& x) {
        Tensors leaves;
        for (int i = 0; i < 3; ++i) leaves.push_back(clone(x[i]).requires_grad(true));
        const Tensor out = spmm(softmax(sddmm(leaves[0], leaves[1], pairs, options) / 8), leaves[2], options);
        Tensors all = grad(out, leaves, {.seed = x[3]});
        all.push_back(out);
        return all;
      };
      const Tensors expected = results(clean), found = results(junk);
      for (int i = 0; i < 4; ++i) EXPECT_CLOSE(found[i], expected[i]) << printed(number, " ", wanted, ", result ", i);
    };
    for (const ProductKernel kernel : kProductKernels) expect_no_effect(pattern, kernel);
    expect_no_effect(BlockPattern(pattern, 16 << number % 3), ProductKernel::tiles);
  }
}

}  // namespace
}  // namespace lacuna::test
