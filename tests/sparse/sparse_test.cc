#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;

LACUNA_DEVICE_SUITE(SparseEdges);

/// Calls `body` with each kernel that takes float32 on the device.
void for_kernels(Device device, const std::function<void(ProductOptions)>& body) {
  for (const ProductKernel kernel : kProductKernels) {
    if (runnable(kernel, empty({}, device), patterns::causal(1)) != kernel) continue;
    SCOPED_TRACE(kernel);
    body({kernel});
  }
}

TEST_P(SparseEdges, NothingIsMadeDense) {
  constexpr int64_t kSize = 200000;
  reset_peak_memory(device());
  const int64_t before = memory_stats(device()).allocated;
  const CsrTensor identity = CsrTensor(patterns::window(kSize, 0), ones({kSize}, device())).requires_grad(true);
  backward(sum(matmul(identity, ones({kSize, 1}, device()))));
  EXPECT_TRUE(equal(identity.grad(), identity));
  EXPECT_LT(memory_stats(device()).peak - before, 64 << 20);
}

TEST_P(SparseEdges, MembersOfABatchMayDiffer) {
  const CsrTensor batch = to_csr(constant({1, 0, 0, 0, 1, 2, 3, 4}, {2, 2, 2}));
  EXPECT_THAT(sum(patterns::degrees(batch.pattern()), 1).to_vector<int>(), ElementsAre(1, 4));
  EXPECT_CLOSE(matmul(batch, constant({1, 1})), {1, 0, 3, 7});
  EXPECT_EQ(to_csr(eye(7, device())).nnz(), 7);
}

TEST_P(SparseEdges, CoordinatesAreSortedAndRepeatsAddUp) {
  const Tensor values = learnable({7, 2, 9, 3});
  const auto [rows, columns, merged] =
      to_coo(CsrTensor::from_coo(indices({0, 0, 0, 0}), indices({2, 1, 0, 1}), values, {1, 3}));
  EXPECT_THAT(columns.to_vector<int>(), ElementsAre(0, 1, 2));
  EXPECT_CLOSE(merged, {9, 5, 7});
  EXPECT_CLOSE(grad(merged, {values}, {.seed = constant({1, 2, 3})})[0], {3, 2, 1, 2});
}

TEST_P(SparseEdges, TilesComeInRowMajorOrder) {
  const BlockSparseTensor blocks = to_blocks(to_csr(constant({0, 0, 7, 0, 9, 0, 0, 0}, {2, 4})), 2);
  EXPECT_THAT(blocks.pattern().layout().columns().to_vector<int>(), ElementsAre(0, 1));
  EXPECT_CLOSE(blocks.values(), {0, 0, 9, 0, 7, 0, 0, 0});
}

TEST_P(SparseEdges, SlotsOutsideThePatternTakeNoPart) {
  const BlockPattern pattern(patterns::causal(2), 16);
  const Tensor values = pad(constant({1, kNaN, 2, 2}, {1, 2, 2}, DType::f16), {0, 14, 0, 14}, kNaN).requires_grad(true);
  const BlockSparseTensor blocks(pattern, values);
  const Tensor out = spmm(blocks, constant({1, 10}, {2, 1}, DType::f16));
  backward(sum(out));
  EXPECT_CLOSE(out, {1, 22});
  EXPECT_EQ(sum(values.grad()).item<int>(), 12);
  EXPECT_EQ(sum(softmax(blocks).values()).item<int>(), 2);
  EXPECT_EQ(sum((blocks * 2 + transpose(blocks)).values()).item<int>(), 15);
}

TEST_P(SparseEdges, EachRowOfASoftmaxHasItsOwnMaximum) {
  const Tensor x = learnable({70, 0, 0, 0, -kInf, -kInf, -kInf, 5}, {4, 2});
  const Pattern pattern = patterns::full(4, 2);
  for (const Tensor& y :
       {to_dense(softmax(to_csr(x, pattern))), to_dense(softmax(to_blocks(x, BlockPattern(pattern, 1))))}) {
    EXPECT_CLOSE(y, {1, 0, 0.5, 0.5, 0, 0, 0, 1});
    EXPECT_CLOSE(grad(y, {x}, {.seed = expand(constant({1, 0}), {4, 2})})[0], {0, 0, 0.25, -0.25, 0, 0, 0, 0});
  }
}

TEST_P(SparseEdges, NoEntriesAndNoDepthGiveZeros) {
  for_kernels(device(), [](ProductOptions options) {
    const Tensor x = learnable({1, 2, 3}, {3, 1}), nothing = zeros({2, 0}, device());
    const CsrTensor none = to_csr(zeros({3, 3}, device()));
    const Tensor out = spmm(none, x, options);
    EXPECT_CLOSE(cat({out, grad(sum(out), {x})[0]}), zeros({6, 1}));
    EXPECT_EQ(transpose(none).shape(), Shape(3, 3));
    EXPECT_CLOSE(sddmm(nothing, nothing, patterns::window(2, 0), options).values(), zeros({2}));
  });
}

TEST_P(SparseEdges, GradientsAreRepeatable) {
  set_deterministic(true);
  const CsrTensor column(patterns::full(4096, 1), flatten(expand(constant({1e8, 1, -1e8, 1}), {1024, 4})));
  const Tensor x = learnable({1}, {1, 1});
  for (const ProductKernel kernel : {ProductKernel::automatic, ProductKernel::rows, ProductKernel::entries}) {
    const auto gradient = [&] { return grad(sum(spmm(column, x, {kernel})), {x})[0].item<float>(); };
    const float first = gradient();
    for (int run = 0; run < 100; ++run) ASSERT_EQ(gradient(), first) << kernel;
  }
}

TEST_P(SparseEdges, DispatchFollowsTheStructure) {
  const Tensor x = empty({4096, 256}, {DType::bf16, device()});
  const auto chosen = [&](const Pattern& pattern) {
    return std::pair(sddmm_kernel(x, x, pattern),
                     spmm_kernel(CsrTensor(pattern, empty({pattern.nnz()}, x.options())), x));
  };
  const Pattern even = patterns::random(4096, 4096, 0.005);
  EXPECT_EQ(chosen(even).second, ProductKernel::rows);
  EXPECT_EQ(chosen(patterns::window(4096, 1) | patterns::global(4096, {7})),
            std::pair(ProductKernel::entries, ProductKernel::entries));
  EXPECT_EQ(chosen(patterns::random(4096, 4096, 0.0003)).second,
            device().is_cuda() ? ProductKernel::entries : ProductKernel::rows);
  EXPECT_EQ(chosen(patterns::window(4096, 64)), std::pair(ProductKernel::tiles, ProductKernel::tiles));
  EXPECT_EQ(chosen(patterns::window(4096, 0)).first, device().is_cuda() ? ProductKernel::tiny : ProductKernel::rows);
  EXPECT_REFUSED(sddmm(x, x, BlockPattern(even, 5), {ProductKernel::tiles}), "multiple of 16");
  EXPECT_REFUSED(sddmm(x, x, even, {ProductKernel::cusparse}), "cusparse cannot run");
}

template <class Sparse>
void expect_tensor_ops(const Sparse& x) {
  const Sparse copy = clone(x), shared = detach(x);
  EXPECT_TRUE(equal(to(to(x, TensorOptions(DType::f64)), x.options()), x));
  EXPECT_EQ(to(x, DType::f16).dtype(), DType::f16);
  EXPECT_EQ(to(x, Device::cpu()).device(), Device::cpu());
  copy_(x, 2 * copy);
  EXPECT_TRUE(equal(shared, copy + copy));
  EXPECT_FALSE(equal(x, copy));
  EXPECT_REFUSED(copy_(x, transpose(x)), "patterns differ", "sparse_test.cc");

  EXPECT_TRUE(equal(x.requires_grad(true).grad(), 0 * copy));
  const Tensor dropped = to_dense(dropout(x, 0.5));
  backward(sum(dropped));
  EXPECT_CLOSE(to_dense(x.grad() * x), dropped);
  EXPECT_NEAR(sum(ne(dropped, 0)).item<double>() / static_cast<double>(x.nnz()), 0.5, 0.1);
  EXPECT_FALSE(x.requires_grad(false).requires_grad());
  EXPECT_THAT(printed(x), testing::HasSubstr("Tensor [30, 30]"));
}

TEST_P(SparseEdges, BothTypesCopyMoveDropAndPrint) {
  const Tensor a = randn({30, 4}, device()), b = randn({4, 30}, device());
  const CsrTensor product = masked_matmul(a, b, patterns::causal(30));
  EXPECT_CLOSE(product.values(), to_csr(matmul(a, b), product.pattern()).values());
  expect_tensor_ops(product);
  expect_tensor_ops(masked_matmul(a, b, BlockPattern(patterns::causal(30), 8)));
}

TEST(SparseTensors, RefuseWhatDoesNotFit) {
  const Pattern pattern = patterns::causal(3);
  const CsrTensor x(pattern, ones({6}));
  EXPECT_REFUSED(CsrTensor(pattern, ones({5})), "[5]", "[6]");
  EXPECT_REFUSED(BlockSparseTensor(BlockPattern(pattern, 2), ones({4, 2, 2})), "[3, 2, 2]");
  EXPECT_REFUSED(CsrTensor::from_coo(arange(2), arange(2), ones({3}), {2, 2}), "2 places");
  EXPECT_REFUSED(sddmm(ones({3, 2}), ones({4, 2}), pattern), "sddmm", "[4, 2]");
  EXPECT_REFUSED(sddmm(ones({2, 3, 2}), ones({3, 2}), unsqueeze(pattern, 0)), "expand");
  EXPECT_REFUSED(spmm(x, ones({4, 2})), "spmm", "[3, 3]", "[4, 2]", "sparse_test.cc");
  EXPECT_REFUSED(spmm(x, ones({3, 2}, DType::f64)), "f64");
  EXPECT_REFUSED(softmax(x, 0), "last dimension");
  EXPECT_REFUSED(transpose(x, 1, 1), "last two");
  EXPECT_REFUSED(to_csr(ones({3, 4}), pattern), "[3, 4]");
  EXPECT_REFUSED(x + to_csr(eye(4)), "[4, 4]");
  EXPECT_REFUSED(to_blocks(x, 2) + to_blocks(x, 3), "block sizes");
}

}  // namespace
}  // namespace lacuna::test
