// Float32 parameters beside 16-bit activations, and the CPU's products in every layout.

#include <random>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(MixedPrecision);

double distance(const Tensor& found, const Tensor& expected) {
  const auto norm = [](const Tensor& x) { return sqrt(sum(x * x)).item<double>(); };
  return norm(to(detach(found), expected.options()) - detach(expected)) / norm(detach(expected));
}

TEST_P(MixedPrecision, AFloat32ParameterWorksBesideSixteenBits) {
  using T = const Tensor&;
  const Pattern pattern = patterns::window(32, 9);
  const BlockPattern blocks(pattern, 16);
  const std::vector<std::function<Tensor(T, T)>> ops{
      [](T x, T w) { return x * w[0]; },
      [](T x, T w) { return w + x; },
      [](T x, T w) { return x / (1 + w * w) - w[1]; },
      [](T x, T w) { return matmul(x, transpose(w, 0, 1)); },
      [](T x, T w) { return matmul(w, x); },
      [](T x, T w) { return matmul(x, w[2]); },
      [&](T x, T w) { return sddmm(x, w, pattern).values(); },
      [&](T x, T w) { return sddmm(w, x, blocks).values(); },
      [&](T x, T w) { return spmm(to_csr(w, pattern), x); },
      [&](T x, T w) { return spmm(to_blocks(x, blocks), w); },
      [](T x, T w) { return x * embedding(arange(32, {DType::i64, x.device()}), w, {.dtype = x.dtype()}); }};
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const Tensor x = randn({3, 32, 32}, {dtype, device()}).requires_grad(true),
                 w = randn({32, 32}, device()).requires_grad(true);
    const auto exact = [](T of) { return detach(to(of, {DType::f64, Device::cpu()})).requires_grad(true); };
    const Tensors inputs{exact(x), exact(w)};
    for (std::size_t i = 0; i < ops.size(); ++i) {
      SCOPED_TRACE(printed(dtype, " op ", i));
      const Tensor out = ops[i](x, w), expected = ops[i](inputs[0], inputs[1]), seed = randn_like(out);
      const Tensors found = grad(out, {x, w}, {.seed = seed}),
                    wanted = grad(expected, inputs, {.seed = detach(exact(seed))});
      EXPECT_EQ(out.dtype(), dtype);
      EXPECT_EQ(found[1].dtype(), DType::f32);
      const double tolerance = dtype == DType::bf16 ? 6e-3 : 8e-4;
      EXPECT_LT(distance(out, expected), tolerance);
      for (const int which : {0, 1}) EXPECT_LT(distance(found[which], wanted[which]), tolerance);
    }
  }
}

TEST_P(MixedPrecision, AFloat32ActivationNeverLosesItsBitsUnasked) {
  const Tensor stream = 2 * randn({4, 8}, device()).requires_grad(true),
               branch = randn({4, 8}, {DType::bf16, device()});
  EXPECT_REFUSED(stream + branch, "f32", "bf16");
  EXPECT_REFUSED(stream += branch[0], "f32", "bf16");
  EXPECT_REFUSED(zeros({4, 8}, device()) += branch, "f32", "bf16");
  EXPECT_REFUSED(branch * ones({8}, {DType::f64, device()}), "f64", "bf16");
}

/// Small whole numbers, whose products and sums are exact in every dtype but for the last rounding.
Tensor whole_matrices(std::mt19937& random, const Shape& shape, DType dtype) {
  const bool is_turned = random() % 2 == 0;
  const int64_t gap = random() % 3, lines = shape[is_turned ? 2 : 1], length = shape[is_turned ? 1 : 2];
  const Tensor x = slice(to(randint(-3, 4, {shape[0], lines, length + gap}), dtype), 2, gap, gap + length);
  return is_turned ? transpose(x, 1, 2) : x;
}

TEST(DenseProducts, AreExactInEveryLayoutOnEachInstructionSet) {
  const auto check = [] {
    for (int trial = 0; trial < 64; ++trial) {
      std::mt19937 random(trial);
      const auto one_of = [&](std::initializer_list<int64_t> sizes) { return sizes.begin()[random() % sizes.size()]; };
      const DType dtype = std::array{DType::bf16, DType::f32, DType::bf16, DType::f16, DType::f64}.at(trial % 5);
      const int64_t batch = one_of({1, 1, 3}), m = one_of({1, 9, 16, 48, 67, 401}), n = one_of({1, 7, 32, 112, 275}),
                    k = m * n > 20000 ? one_of({5, 64}) : one_of({1, 31, 64, 130, 800, 1601});
      SCOPED_TRACE(printed(dtype, Shape(batch, m, n, k)));
      const Tensor a = whole_matrices(random, {batch, m, k}, dtype), b = whole_matrices(random, {batch, k, n}, dtype);
      const std::vector<double> left = a.to_vector<double>(), right = b.to_vector<double>();
      std::vector<double> sums(batch * m * n);
      for (int64_t row = 0; row < batch * m; ++row) {
        for (int64_t term = 0; term < k; ++term) {
          const double factor = left[row * k + term], *line = &right[(row / m * k + term) * n];
          for (int64_t column = 0; column < n; ++column) sums[row * n + column] += factor * line[column];
        }
      }
      EXPECT_TRUE(equal(matmul(a, b), to(tensor(sums, {batch, m, n}), dtype)));
    }
  };
  check();
  on_older_instruction_sets(check);
}

TEST(DenseProducts, KeepInfinitiesInSixteenBits) {
  const auto check = [] {
    for (const int64_t rows : {2, 20}) {
      const Tensor x = full({rows, 20}, 300, DType::f16);
      EXPECT_TRUE(all(eq(matmul(x, full({20, 20}, 300, DType::f16)), kInf)).item<bool>());
      EXPECT_TRUE(all(eq(matmul(x / 1e6, full({20, 20}, -kInf, DType::f16)), -kInf)).item<bool>());
    }
  };
  check();
  on_older_instruction_sets(check);
}

TEST(DenseProducts, CountPastTwoToTheTwentyFourth) {
  constexpr int64_t kTerms = 5 << 22;
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Tensor line = ones({1, kTerms}, dtype);
    EXPECT_EQ(linear(line, line).item<double>(), kTerms);
  }
}

}  // namespace
}  // namespace lacuna::test
