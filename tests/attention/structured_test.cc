// Edge cases and modules of the slice ops, Evoformer attention and QuadTree attention.

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(StructuredEdges);

TEST_P(StructuredEdges, RepeatedSlicesAccumulate) {
  for (const DType dtype : {DType::f32, DType::f64}) {
    const Tensor x = ones({2, 2}, {dtype, device()}), source = learnable({1, 2, 3, 4}, {2, 2}, dtype),
                 scaling = learnable({10, 100}, {2}, dtype);
    scaled_index_add_(x, indices({1, 1}), source, {scaling, 0.5});
    backward(sum(x));
    EXPECT_CLOSE(x, {1, 1, 21, 301});
    EXPECT_CLOSE(source.grad(), {5, 50, 5, 50});
    EXPECT_CLOSE(scaling.grad(), {2, 3});
  }
  const Tensor many = ones({4096}, {DType::bf16, device()});
  EXPECT_EQ(scaled_index_add(zeros({1}, many.options()), zeros({4096}, {DType::i64, device()}), many).item<int>(),
            4096);
}

TEST_P(StructuredEdges, ABadSliceChangesNothing) {
  const Tensor x = ones({3, 2}, device());
  EXPECT_REFUSED(scaled_index_add_(x, indices({0, 2}), constant({1, 2})), "source has shape [2]");
  EXPECT_REFUSED(scaled_index_add_(x, indices({3}), ones({1, 2}, device())).to_vector<float>(), "index 3");
  EXPECT_REFUSED(scaled_index_add_(x, indices({0}), ones({1, 2}, device()), {constant({1, 2, 3})}),
                 "scaling has shape [3]");
  EXPECT_REFUSED(index_select_cat({x}, {indices({-1})}).to_vector<float>(), "index_select_cat", "index -1");
  EXPECT_REFUSED(scaled_index_add_(learnable({1}), indices({0}), constant({1})), "learnable leaf");
  EXPECT_CLOSE(x, ones({3, 2}));
}

TEST_P(StructuredEdges, AnInPlaceAddMayReadItsTargetAndGoThroughAView) {
  const Tensor x = constant({1, 2, 3, 4}, {2, 2}), columns = transpose(x, 0, 1);
  scaled_index_add_(columns, indices({1, 0}), columns);
  EXPECT_CLOSE(x, {3, 3, 7, 7});
}

TEST_P(StructuredEdges, StochasticDepthRunsOnlyTheKeptSamples) {
  nn::StochasticDepth residual(0.75);
  const Tensor x = ones({8, 3}, device()), scaling = constant({1, 2, 3});
  int64_t seen = 0;
  const auto branch = [&](const Tensor& part) {
    seen = part.size(0);
    return part * 2;
  };
  EXPECT_CLOSE(mean(residual(x, branch, scaling), 0), {3, 5, 7});
  EXPECT_EQ(seen, 2);
  residual.eval();
  EXPECT_CLOSE(amin(residual(x, branch, scaling), 0), {3, 5, 7});
  EXPECT_EQ(seen, 8);
}

TEST_P(StructuredEdges, AnEvoformerRowMayBeWhollyOrMostlyMasked) {
  for (const DType dtype : {DType::f32, DType::f16}) {
    for (const int64_t length : {2, 130}) {
      for (const double masked : {-1e9, -kInf}) {
        // The first row is wholly masked, and the second but for its last key.
        const Tensor v = ones({1, 2, length, 1, 1}, {dtype, device()}).requires_grad(true), zero = zeros_like(v);
        const Tensor mask = reshape(pad(full({2 * length - 1}, masked, device()), {0, 1}), {1, 2, 1, 1, length});
        const Tensor out = evoformer_attention(zero, zero, v, {mask, zeros({length, length}, v.options())});
        EXPECT_EQ(Tape(out).size(), 1);
        const double first_row = masked == -kInf ? 0 : 1;
        EXPECT_CLOSE(mean(out, 2), {first_row, 1});
        EXPECT_CLOSE(amax(grad(sum(out), {v})[0], 2), {first_row, static_cast<double>(length)});
      }
    }
  }
}

/// Whether element `from` of x, a flat position, has any effect on element `onto` of the result.
bool reaches(const Tensor& result, int64_t onto, const Tensor& x, int64_t from) {
  const Tensor gradient = grad(sum(select(flatten(result, 0, 2), 0, onto)), {x}, {.retain_graph = true})[0];
  return any(abs(select(flatten(gradient, 0, 2), 0, from)) > 1e-7).item<bool>();
}

TEST_P(StructuredEdges, EvoformerLayersLookWhereTheyShould) {
  nn::MSARowAttention rows(8, 8, 2, 4);
  nn::MSAColumnAttention columns(8, 2, 4);
  nn::TriangleAttention starting(8, 2, 4, nn::TriangleNode::starting), ending(8, 2, 4, nn::TriangleNode::ending);
  for (nn::Module* module : std::initializer_list<nn::Module*>{&rows, &columns, &starting, &ending})
    module->to(device());
  const Tensor x = randn({1, 4, 4, 8}, device()).requires_grad(true), pair = randn_like(x).requires_grad(true);
  const Tensor mask = reshape(ne(arange(16, device()), 7), {1, 4, 4});
  const Tensors results{rows(x, pair, mask), columns(x, mask), starting(x), ending(x)};
  // Position 6 is (1, 2).
  for (int64_t from = 0; from < 16; ++from) {
    const int64_t i = from / 4, j = from % 4;
    EXPECT_EQ(reaches(results[0], 6, x, from), i == 1 && from != 7) << from;
    EXPECT_EQ(reaches(results[0], 6, pair, from), i == 2 && j != 3) << from;
    EXPECT_EQ(reaches(results[1], 6, x, from), j == 2) << from;
    EXPECT_EQ(reaches(results[2], 6, x, from), i == 1 || i == 2) << from;
    EXPECT_EQ(reaches(results[3], 6, x, from), j == 2 || j == 1) << from;
  }
}

TEST_P(StructuredEdges, QuadTreeWeightsAddUpToOne) {
  const Tensor q = randn({1, 4, 8, 1, 3}, device()), seven = full({1, 4, 8, 1, 1}, 7, device());
  EXPECT_CLOSE(quadtree_attention_a(quadtree_pyramid(q, q, seven, 2), {2}), seven);
  EXPECT_CLOSE(quadtree_attention_b(quadtree_pyramid(q, q, seven, 2), {32}, constant({0.3, -1})), seven);

  const Tensor v = learnable({1, 2, 3, 4}, {1, 2, 2, 1, 1}), zero = zeros_like(v),
               out = quadtree_attention_a({{zero, zero, v}}, {});
  EXPECT_CLOSE(out, full_like(v, 2.5));
  EXPECT_CLOSE(grad(sum(out), {v})[0], ones_like(v));
}

TEST_P(StructuredEdges, TiedKeysAreKeptInOrder) {
  const Tensor v = reshape(arange(16, device()), {1, 4, 4, 1, 1}), zero = zeros_like(v);
  // The children of coarse keys 0 and 1 are the top two rows.
  EXPECT_CLOSE(quadtree_attention_b(quadtree_pyramid(zero, zero, v, 2), {2}, constant({-kInf, 0})), full_like(v, 3.5));
  EXPECT_TRUE(all(isnan(quadtree_attention_a(quadtree_pyramid(zero / 0, zero, v, 2), {2}))).item<bool>());
}

TEST_P(StructuredEdges, TheQuadTreeModuleTrainsAllItsParametersRepeatably) {
  set_deterministic(true);
  for (const nn::QuadTreeAttentionOptions options : {nn::QuadTreeAttentionOptions{nn::QuadTreeVariant::a},
                                                     nn::QuadTreeAttentionOptions{nn::QuadTreeVariant::b, true, 2}}) {
    nn::QuadTreeAttention layer(8, 2, {3, 3}, options);
    layer.to(device());
    const Tensor x = randn({2, 8, 12, 8}, device()),
                 context = options.position_filter ? Tensor() : randn({2, 4, 16, 8}, device());
    Tensors parameters;
    for (const auto& [name, parameter] : layer.parameters()) parameters.push_back(parameter);
    const auto gradients = [&] { return grad(layer(x, context), parameters, {.seed = x}); };
    const Tensors first = gradients(), second = gradients();
    for (std::size_t i = 0; i < first.size(); ++i)
      EXPECT_TRUE(equal(first[i], second[i]) && any(first[i]).item<bool>()) << i;
  }
}

TEST_P(StructuredEdges, RefuseWhatDoesNotFit) {
  const Tensor x = zeros({1, 6, 6, 1, 2}, device()), keys = flatten(x, 1, 2);
  EXPECT_REFUSED(quadtree_pyramid(x, x, x, 3), "multiple of 4", "6 x 6");
  EXPECT_REFUSED(quadtree_attention_a({{x, x, x}, {x, x, x}}, {1}), "not twice");
  EXPECT_REFUSED(quadtree_attention_a({{x, x, x}}, {1}), "one entry fewer");
  EXPECT_REFUSED(quadtree_attention_b({{x, x, x}}, {}, constant({0, 0})), "level_logits", "[1]");
  EXPECT_REFUSED(
      quadtree_attention_b({{x, x, x}}, {}, constant({0}), {.position_biases = {zeros({1, 2, 3}, device())}}), "odd");
  EXPECT_REFUSED(quadtree_scores(x, keys, full({1, 6, 2, 1}, 36, {DType::i64, device()})).to_vector<float>(),
                 "quadtree_scores", "index 36");
  EXPECT_REFUSED(quadtree_aggregate(x, keys, indices({0})), "[B, N, F, C, H]");
  EXPECT_REFUSED(evoformer_attention(x, x, x, {.mask = zeros({1, 6, 1, 6, 6}, device())}), "mask", "[1, 6, 1, 1, 6]");
  EXPECT_REFUSED(evoformer_attention(x, keys, x), "[B, N, L, H, D]");
  EXPECT_REFUSED(nn::Conv2d(3, 4, 3)(zeros({1, 3, 2, 2})), "[4, 3, 3, 3]", "[1, 3, 2, 2]");
}

}  // namespace
}  // namespace lacuna::test
