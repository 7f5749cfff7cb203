// However the CPU's threads share a kernel's work, the result is the same.

#include <random>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

class SharedWork : public testing::Test {
 protected:
  void TearDown() override { set_num_threads(usual_); }

 private:
  const int usual_ = num_threads();
};

TEST_F(SharedWork, ProductsHaveTheSameBitsOnAnyNumberOfThreads) {
  for (int round = 0; round < 24; ++round) {
    std::mt19937 random(round);
    const auto up_to = [&](int most) { return static_cast<int64_t>(1 + random() % most); };
    const DType dtype = std::array{DType::f32, DType::bf16, DType::f64}.at(round % 3);
    const int64_t batch = round % 5 == 0 ? 2 : 1, m = up_to(900), n = up_to(600), k = up_to(round % 2 == 0 ? 1700 : 90);
    const auto draw = [&](int64_t rows, int64_t columns) {
      return random() % 2 == 0 ? randn({batch, rows, columns}, dtype)
                               : transpose(randn({batch, columns, rows}, dtype), 1, 2);
    };
    const Tensor a = draw(m, k), b = draw(k, n);
    SCOPED_TRACE(printed(a.shape(), a.strides(), b.shape(), b.strides(), dtype));
    set_num_threads(1);
    const Tensor alone = matmul(a, b);
    const Tensor last_rows = sum(to(select(a, 1, m - 1), DType::f64) * to(select(b, 2, n - 1), DType::f64), -1);
    EXPECT_TRUE(allclose(to(select(select(alone, 1, m - 1), 1, n - 1), DType::f64), last_rows,
                         {.rtol = dtype == DType::bf16 ? 1e-2 : 1e-4, .atol = 1e-3}));
    for (const int threads : {3, 16}) {
      set_num_threads(threads);
      EXPECT_TRUE(equal(matmul(a, b), alone)) << threads << " threads";
    }
  }
}

TEST_F(SharedWork, WideJoinsAreFusedPieceByPiece) {
  set_num_threads(3);
  for (int round = 0; round < 16; ++round) {
    std::mt19937 random(round);
    const auto wide = [&] { return static_cast<int64_t>(128 + random() % 900); };
    const DType dtype = kFloats.at(round % kFloats.size());
    const int64_t first = wide(), second = wide(), gap = wide();
    const Tensor x = randn({2, 45, first}, dtype), y = randn({2, 45, second}, dtype), row = randn({45, 1}, dtype);
    const Tensor table = randn({9, second}, dtype), index = randint(0, 9, {2, 45}, DType::i64);
    const auto joined = [&] {
      const Tensor inner = cat({-x, y * row}, -1), stacked = cat({slice(y, 1, 0, 20), -slice(y, 1, 20, 45)}, 1);
      return Tensors{pad(inner, {gap, 0}), cat({pad(relu(x), {0, gap}), stacked}, -1),
                     cat({embedding(index, table), pad(x, {0, gap})}, -1) * row,
                     cat({to(pad(y, {gap, 0}) > 0, DType::i64), to(x < 0, DType::i64)}, -1),
                     roll(inner, first, -1) + inner};
    };
    const Tensors expected = joined();
    for (std::size_t i = 0; i < expected.size(); ++i)
      EXPECT_TRUE(equal(fuse([&] { return joined()[i]; }), expected[i])) << "round " << round << ", result " << i;
    const Tensors together = fuse(joined);
    for (std::size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(equal(together[i], expected[i])) << round << ' ' << i;
  }
}

}  // namespace
}  // namespace lacuna::test
