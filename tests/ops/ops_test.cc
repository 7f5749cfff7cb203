// What the tables of cases cannot say: exact answers at the edges, whole numbers, and errors.

#include <cmath>
#include <numbers>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;

LACUNA_DEVICE_SUITE(OpEdges);

TEST_P(OpEdges, FunctionsHoldAtTheEndsOfTheLine) {
  for (const DType dtype : kFloats) {
    SCOPED_TRACE(dtype);
    const Tensor x = constant({-kInf, -1024, 0, 1024, kInf, kNaN}, {6}, dtype), finite = slice(x, 0, 1, 4);
    EXPECT_CLOSE(exp(x), {0, 0, 1, kInf, kInf, kNaN});
    EXPECT_CLOSE(log(x), {kNaN, kNaN, -kInf, std::log(1024), kInf, kNaN});
    EXPECT_CLOSE(tanh(x), {-1, -1, 0, 1, 1, kNaN});
    EXPECT_CLOSE(sigmoid(x), {0, 0, 0.5, 1, 1, kNaN});
    EXPECT_CLOSE(softplus(x), {0, 0, std::numbers::ln2, 1024, kInf, kNaN});
    EXPECT_CLOSE(relu(x), {0, 0, 0, 1024, kInf, kNaN});
    EXPECT_CLOSE(maximum(zeros_like(x), x), {0, 0, 0, 1024, kInf, kNaN});
    EXPECT_CLOSE(clamp(x, -1, kInf), {-1, -1, 0, 1024, kInf, kNaN});
    EXPECT_CLOSE(isfinite(x), {0, 1, 1, 1, 0, 0});
    for (const auto activation : {gelu, gelu_tanh, silu}) {
      const Tensor input = detach(finite).requires_grad(true), out = activation(input);
      EXPECT_CLOSE(out, {0, 0, 1024});
      EXPECT_CLOSE(grad(sum(out), {input})[0], {0, 0.5, 1});
    }
  }
}

TEST_P(OpEdges, KinksHaveTheirAgreedGradients) {
  const Tensor x = learnable({0, 2, 2});
  const auto slope = [&](const Tensor& y) { return grad(sum(y), {x})[0]; };
  EXPECT_CLOSE(slope(relu(x)), {0, 1, 1});
  EXPECT_CLOSE(slope(abs(x)), {0, 1, 1});
  EXPECT_CLOSE(slope(amax(x)), {0, 0.5, 0.5});
  EXPECT_CLOSE(slope(maximum(x, constant({2}))), {0, 0.5, 0.5});
  EXPECT_CLOSE(slope(pow(x, zeros_like(x))), {0, 0, 0});
  EXPECT_CLOSE(slope(pow(zeros_like(x), x + 1)), {0, 0, 0});
  EXPECT_CLOSE(slope(slice(x, 0, 0, 2, 2)), {1, 0, 0});
}

TEST_P(OpEdges, ASoftmaxOverNothingIsZero) {
  const Tensor x = learnable({-kInf, -kInf, 1e30, -1e30}, {2, 2}), y = softmax(x);
  EXPECT_CLOSE(y, {0, 0, 1, 0});
  EXPECT_CLOSE(grad(y, {x}, {.seed = randn_like(x)})[0], {0, 0, 0, 0});
  EXPECT_CLOSE(select(log_softmax(x), 0, 0), {-kInf, -kInf});
  EXPECT_CLOSE(logsumexp(x, 1), {-kInf, 1e30});
  EXPECT_CLOSE(grad(logsumexp(x, 1), {x}, {.seed = constant({1, 1})})[0], {0, 0, 1, 0});
}

TEST_P(OpEdges, CrossEntropyCountsOnlyItsTargets) {
  const Tensor logits = learnable({0, 0, -kInf, -kInf, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}, {4, 4});
  const Tensor ignored = cross_entropy(logits, indices({-100, -100, -100, -100}));
  EXPECT_EQ(ignored.item<double>(), 0);
  EXPECT_CLOSE(grad(ignored, {logits})[0], zeros({4, 4}));
  // Micro-batches with unequal counts are summed and then divided, which averaging their means would get wrong.
  const auto part = [&](const std::vector<int64_t>& targets) {
    return cross_entropy(logits, indices(targets), {.reduction = Reduction::sum});
  };
  EXPECT_NEAR(((part({0, -100, -100, -100}) + part({-100, 1, 2, 3})) / 4).item<double>(), 1.213008, 1e-6);
  EXPECT_NEAR(cross_entropy(logits, indices({0, 1, 2, 3})).item<double>(), 1.213008, 1e-6);
  EXPECT_NEAR(cross_entropy(constant({1e9, 1e9}, {1, 2}), indices({1})).item<double>(), std::numbers::ln2, 1e-6);
}

TEST_P(OpEdges, BinaryCrossEntropyStaysFinite) {
  const Tensor p = learnable({0, 1, 0}),
               loss = binary_cross_entropy(p, constant({0, 1, 1}), {.reduction = Reduction::none});
  EXPECT_CLOSE(loss, {0, 0, 100});
  EXPECT_TRUE(all(isfinite(grad(sum(loss), {p})[0])).item<bool>());
  EXPECT_CLOSE(binary_cross_entropy_with_logits(constant({1e4, -1e4}), constant({1, 1})), std::vector{5e3});
}

TEST_P(OpEdges, LongSumsLoseNothing) {
  EXPECT_EQ(sum(ones({4096}, {DType::bf16, device()})).item<int>(), 4096);
  EXPECT_EQ(mean(full({3000}, 60000, {DType::f16, device()})).item<int>(), 60000);
  EXPECT_CLOSE(mean(full({3000000}, 0.1, device())), {0.1}, 3e-6);
  const Tensor table = zeros({1, 1}, {DType::bf16, device()}).requires_grad(true);
  backward(sum(embedding(zeros({4096}, {DType::i64, device()}), table)));
  EXPECT_EQ(table.grad().item<int>(), 4096);
}

TEST_P(OpEdges, TransposingCopiesAreExact) {
  for (const DType dtype : {DType::bf16, DType::f32, DType::i64}) {
    const Tensor x = to(randint(0, 256, {3, 70, 2, 131}), dtype), here = to(x, device());
    for (const Dims& order : {Dims{0, 3, 2, 1}, Dims{3, 0, 2, 1}, Dims{2, 0, 3, 1}}) {
      const auto copy_of = [&](const Tensor& y) { return contiguous(permute(slice(y, 3, 1, 130), order)); };
      EXPECT_TRUE(equal(to(copy_of(here), Device::cpu()), copy_of(x))) << printed(dtype, order);
    }
  }
}

TEST_P(OpEdges, ScattersAreRepeatable) {
  set_deterministic(true);
  const Tensor values = flatten(expand(constant({1e8, 1, -1e8, 1}), {1024, 4})),
               index = zeros({4096}, {DType::i64, device()});
  const auto total = [&] { return index_add(constant({0}), 0, index, values).item<float>(); };
  const float first = total();
  EXPECT_THAT(first, testing::AnyOf(1, 2048));  // Added in order in float32, or exactly.
  for (int run = 0; run < 100; ++run) ASSERT_EQ(total(), first);
}

TEST_P(OpEdges, WholeNumbersStayExact) {
  const int64_t big = (int64_t{1} << 60) + 1;
  const Tensor x = indices({big, -3, 7});
  EXPECT_THAT((x * 2 - x + 1).to_vector<int64_t>(), ElementsAre(big + 1, -2, 8));
  EXPECT_EQ(sum(abs(x)).item<int64_t>(), big + 10);
  EXPECT_EQ(amax(x).item<int64_t>(), big);
  EXPECT_THAT(clamp(x, 0, kInf).to_vector<int64_t>(), ElementsAre(big, 0, 7));
  EXPECT_THAT(topk(x, 2, {.largest = false}).values.to_vector<int64_t>(), ElementsAre(-3, 7));
  EXPECT_THAT(index_add(x, 0, indices({1, 1}), indices({1, -5})).to_vector<int64_t>(), ElementsAre(big, -7, 7));
  EXPECT_EQ(sum(ones({300}, {DType::u8, device()})).item<int>(), 300);
}

TEST_P(OpEdges, TiesGoToTheLowerIndex) {
  const Tensor x = constant({1, 3, -0.0, 3, 0, 1, kNaN, 2, kNaN, 2}, {2, 5});
  EXPECT_THAT(topk(x, 4).indices.to_vector<int>(), ElementsAre(1, 3, 0, 2, 1, 3, 2, 4));
  EXPECT_THAT(topk(x, 2, {.largest = false}).indices.to_vector<int>(), ElementsAre(2, 4, 0, 2));
  EXPECT_THAT(argmax(x, 1).to_vector<int>(), ElementsAre(1, 1));
  EXPECT_EQ(argmin(select(x, 0, 0)).item<int>(), 2);
  EXPECT_EQ(argmax(x).item<int>(), 6);
  EXPECT_EQ(topk(x, 0).values.shape(), Shape(2, 0));
}

TEST_P(OpEdges, ComparisonsRoundANumberAsTheTensorWas) {
  EXPECT_TRUE(eq(full({}, 0.1, {DType::bf16, device()}), 0.1).item<bool>());
  EXPECT_CLOSE(ne(constant({1, kNaN}), constant({1, kNaN})), {0, 1});
  EXPECT_CLOSE(any(constant({0, 0, 0, 2}, {2, 2}), 1), {0, 1});
  EXPECT_FALSE(equal(constant({1}), constant({1}, {})));
}

TEST_P(OpEdges, ABadIndexIsAnErrorByTheNextSynchronisation) {
  const Tensor x = ones({3, 2}, device());
  const auto read = [](const Tensor& result) { return result.to_vector<float>(); };
  EXPECT_REFUSED(read(embedding(indices({0, 3}), x)), "embedding", "index 3", "size 3");
  EXPECT_REFUSED(read(gather(x, 1, reshape(indices({-1}), {1, 1}))), "gather", "index -1");
  EXPECT_REFUSED(read(index_add(x, 0, indices({0, 3}), ones({2, 2}, device()))), "index_add", "index 3");
  EXPECT_REFUSED(read(cross_entropy(x, indices({0, 2, 1}))), "cross_entropy", "index 2");
  EXPECT_REFUSED(read(embedding(indices({0}), zeros({0, 2}, device()))), "index 0", "size 0");
  EXPECT_REFUSED(index_add(x, 0, indices({0, 2}), constant({1, 2})), "source has shape [2]");
  EXPECT_CLOSE(x, ones({3, 2}));
}

TEST_P(OpEdges, DropoutKeepsItsShareWithoutStructure) {
  const Tensor kept = to(dropout(ones({512, 512}, device()), 0.25) > 0, DType::f32) - 0.75;
  EXPECT_NEAR(mean(kept).item<double>(), 0, 0.004);
  for (const int dim : {0, 1}) {
    EXPECT_NEAR(var(mean(kept, dim)).item<double>() * 512, 0.1875, 0.05);
    for (const int lag : {1, 2, 8, 64})
      EXPECT_NEAR(mean(slice(kept, dim, lag, 512) * slice(kept, dim, 0, -lag)).item<double>(), 0, 0.002);
  }
  EXPECT_CLOSE(dropout(constant({kInf, 1}), 1), std::vector{0.0, 0.0});
}

TEST_P(OpEdges, Float32ParametersServe16BitInputs) {
  const Tensor x = constant({1, 3}, {1, 2}, DType::bf16), weight = learnable({2, 2}), bias = learnable({0.5, 0.5});
  const Tensor out = linear(layer_norm(x, {weight, bias}), eye(2, x.options()), bias);
  backward(sum(out));
  EXPECT_CLOSE(out, {-1, 3});
  EXPECT_EQ(bias.grad().dtype(), DType::f32);
  EXPECT_CLOSE(bias.grad(), {2, 2});
}

TEST_P(OpEdges, AFloat32WeightIsRoundedButItsGradientIsNot) {
  const Tensor x = learnable({256, 1}, {2, 1}, DType::bf16), weight = learnable({3 + 0x1p-10}, {1, 1});
  const Tensor out = linear(x, weight);
  EXPECT_CLOSE(out, {768, 3}, 0);
  const Tensors plain = grad(sum(out), {x, weight}, {.retain_graph = true});
  EXPECT_CLOSE(plain[0], {3, 3}, 0);
  EXPECT_CLOSE(plain[1], {257}, 0);
  const Tensor recorded = grad(sum(out), {x}, {.create_graph = true})[0];
  EXPECT_CLOSE(grad(sum(recorded), {weight})[0], {2}, 0);
  EXPECT_REFUSED(linear(x, to(weight, DType::f16)), "weight", "f16");
}

TEST_P(OpEdges, Float32MeansFloat32) {
  const Tensor x = full({128, 128}, 1 + 0x1p-16, device());
  EXPECT_CLOSE(amin(matmul(x, eye(128, device()))), {1 + 0x1p-16}, 0);
}

TEST(Ops, ErrorsNameTheOpTheValuesAndTheLine) {
  const Tensor x = zeros({2, 3});
  EXPECT_REFUSED(x + zeros({4}), "add", "[2, 3]", "[4]", printed("ops_test.cc:", __LINE__));
  EXPECT_REFUSED(x * zeros({3}, DType::f64), "mul", "f32", "f64");
  EXPECT_REFUSED(x - Tensor(), "sub", "undefined");
  EXPECT_REFUSED(arange(3) / 2, "div", "i64");
  EXPECT_REFUSED(arange(3) * 0.5, "0.5");
  EXPECT_REFUSED(where(x, x, x), "boolean");
  EXPECT_REFUSED(matmul(x, x), "matmul", "[2, 3] and [2, 3]");
  EXPECT_REFUSED(linear(x, x, zeros({3})), "bias", "[2]");
  EXPECT_REFUSED(reshape(x, {4, -1}), "6 elements");
  EXPECT_REFUSED(reshape(x, {-1, -1}), "only one");
  EXPECT_REFUSED(permute(x, {0, 0}), "twice");
  EXPECT_REFUSED(expand(x, {2, 4}), "[2, 4]");
  EXPECT_REFUSED(slice(x, 0, 0, 1, 0), "step");
  EXPECT_REFUSED(select(x, 1, 3), "index 3");
  EXPECT_REFUSED(split_with_sizes(x, {1, 1}, 1), "add up to 2");
  EXPECT_REFUSED(cat({x, zeros({3, 2})}), "[3, 2]");
  EXPECT_REFUSED(stack({}), "no tensors");
  EXPECT_REFUSED(pad(x, {-2, -2}), "crop more");
  EXPECT_REFUSED(sum(x, 2), "dim 2");
  EXPECT_REFUSED(sum(x, {1, -1}), "twice");
  EXPECT_REFUSED(amax(zeros({0})), "no elements");
  EXPECT_REFUSED(topk(x, 4), "k is 4");
  EXPECT_REFUSED(layer_norm(x, {.weight = ones({2})}), "weight", "[3]");
  EXPECT_REFUSED(cross_entropy(x, arange(3)), "[2, 3]", "[3]");
  EXPECT_REFUSED(mse_loss(x, zeros({3})), "mse_loss", "[3]");
  EXPECT_REFUSED(dropout(x, kNaN), "p must be");
}

TEST(Ops, RefuseMixedDevices) {
  if (cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  EXPECT_REFUSED(ones({2}) + ones({2}, Device::cuda()), "cpu", "cuda");
  EXPECT_REFUSED(embedding(arange(1), ones({2, 2}, Device::cuda())), "cpu", "cuda");
}

}  // namespace
}  // namespace lacuna::test
