#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;

constexpr std::array kDTypes{DType::f64, DType::f32, DType::f16, DType::bf16,
                             DType::i64, DType::i32, DType::u8,  DType::boolean};

LACUNA_DEVICE_SUITE(TensorsOnDevice);

TEST(Shapes, IndexCompareAndBroadcast) {
  const Shape shape(2, 3, 4);
  EXPECT_EQ(shape[-1], 4);
  EXPECT_EQ(shape.numel(), 24);
  EXPECT_EQ(printed(shape), "[2, 3, 4]");
  EXPECT_EQ(broadcast_shapes({3, 1}, {2, 1, 0}), Shape(2, 3, 0));
  EXPECT_REFUSED(shape[3], "3");
  EXPECT_REFUSED(broadcast_shapes({3}, {4}), "[3]", "[4]");
  EXPECT_REFUSED(Shape(std::vector<int64_t>(kMaxRank + 1, 1)), "12");
}

TEST(Tensors, TheDTypeFollowsTheValues) {
  EXPECT_EQ(tensor({1.0F}).dtype(), DType::f32);
  EXPECT_EQ(tensor(1.0).dtype(), DType::f64);
  EXPECT_EQ(tensor(1.0).shape(), Shape());
  EXPECT_EQ(tensor({1, 2}).dtype(), DType::i32);
  EXPECT_THAT(tensor({true, false}).to_vector<bool>(), ElementsAre(true, false));
  EXPECT_EQ(tensor(INT64_MAX).item<int64_t>(), INT64_MAX);
  EXPECT_EQ(tensor({1.5F, 2.5F}).data<float>()[1], 2.5F);
}

TEST(Tensors, TakeAShapeAsAVectorOrAsOneSizeInBraces) {
  EXPECT_EQ(empty(std::vector<int64_t>{2, 3}).shape(), Shape(2, 3));
  EXPECT_EQ(empty(std::vector<int64_t>{4}, DType::i32).dtype(), DType::i32);
  EXPECT_CLOSE(tensor({1.0, 2.0}, {2}), {1, 2});
  EXPECT_CLOSE(tensor(std::vector{1, 2, 3}, {3}), {1, 2, 3});
}

TEST(Tensors, RefuseMisuse) {
  EXPECT_REFUSED(tensor({1, 2, 3}, {2, 2}), "3", "[2, 2]");
  EXPECT_REFUSED(zeros({2, -1}), "-1");
  EXPECT_REFUSED(zeros({int64_t{1} << 40, int64_t{1} << 40}), "1099511627776");
  EXPECT_REFUSED(zeros({2}).item<float>(), "one element");
  EXPECT_REFUSED(zeros({2}).data<double>(), "f32", "f64");
  EXPECT_REFUSED(transpose(zeros({2, 2}), 0, 1).data<float>(), "contiguous");
  EXPECT_REFUSED(arange(3).requires_grad(true), "floating-point");
  EXPECT_REFUSED(full({1}, 0.5, DType::i32), "0.5", "i32");
  EXPECT_REFUSED(Tensor().shape(), "undefined");
  EXPECT_REFUSED(Device::parse("cuda:99"), "Device");
  EXPECT_REFUSED(Device::parse("tpu"), "tpu");
}

TEST(Tensors, PrintTheirValues) {
  EXPECT_EQ(printed(tensor({1, 2, 3, 40}, {2, 2})), "[[ 1,  2],\n [ 3, 40]] (i32 [2, 2], cpu)");
  EXPECT_THAT(printed(ones({}).requires_grad(true)), testing::EndsWith("(f32 [], cpu, requires grad)"));
  EXPECT_THAT(printed(expand(arange(1000), {1000000, 1000})),
              testing::AllOf(testing::HasSubstr("..."), testing::SizeIs(testing::Lt(1000))));
  EXPECT_EQ(printed(Tensor()), "(undefined tensor)");
}

TEST_P(TensorsOnDevice, EveryDTypeConvertsToEveryOther) {
  for (const DType from : kDTypes) {
    for (const DType into : kDTypes) {
      const Tensor x = to(arange(19, {DType::i64, device()}), from);
      const bool is_flag = from == DType::boolean || into == DType::boolean;
      EXPECT_EQ(sum(to(to(x, into), DType::f64)).item<int>(), is_flag ? 18 : 171) << from << " to " << into;
      EXPECT_EQ(to(slice(x, 0, 1, 9, 3), TensorOptions(into)).to_vector<int>().back(), is_flag ? 1 : 7)
          << from << " to " << into;
    }
  }
}

TEST_P(TensorsOnDevice, ConversionsRoundAndSaturate) {
  EXPECT_THAT(to(constant({-1.9, 1e20, -1e20, kNaN}), DType::i32).to_vector<int>(),
              ElementsAre(-1, INT32_MAX, INT32_MIN, 0));
  EXPECT_CLOSE(to(constant({257, 259, kInf, kNaN}), DType::bf16), {256, 260, kInf, kNaN}, 0);
  EXPECT_CLOSE(to(constant({2049, 2051, 1e6, 0x1p-24, kNaN}), DType::f16), {2048, 2052, kInf, 0x1p-24, kNaN}, 0);
}

TEST_P(TensorsOnDevice, FactoriesFillEveryElement) {
  EXPECT_CLOSE(eye(2, device()), {1, 0, 0, 1});
  EXPECT_CLOSE(arange(5, -2, -3, device()), {5, 2, -1});
  EXPECT_CLOSE(full({3}, 2.5, {DType::bf16, device()}), {2.5, 2.5, 2.5});
  EXPECT_EQ(arange(3, 1, 1, device()).numel(), 0);
}

TEST_P(TensorsOnDevice, OneSeedGivesTheSameNumbersOnEveryDevice) {
  const auto draws = [](Device place) {
    Generator generator(9);
    return cat({rand({999}, generator, place), to(randint(-5, 5, {999}, generator, {DType::i64, place}), DType::f32),
                dropout(ones({999}, place), 0.5, generator)});
  };
  EXPECT_TRUE(equal(to(draws(device()), Device::cpu()), draws(Device::cpu())));
}

TEST_P(TensorsOnDevice, RandomNumbersHaveTheirMoments) {
  constexpr int64_t kCount = 200000;
  const Tensor uniform = rand({kCount}, device()), normal = randn({kCount}, device());
  EXPECT_NEAR(mean(uniform).item<double>(), 0.5, 0.003);
  EXPECT_NEAR(var(uniform).item<double>(), 1.0 / 12, 0.001);
  EXPECT_NEAR(mean(normal).item<double>(), 0, 0.01);
  EXPECT_NEAR(mean(pow(normal, 4)).item<double>(), 3, 0.1);
  EXPECT_NEAR(mean((uniform - 0.5) * (rand_like(uniform) - 0.5)).item<double>(), 0, 0.001);
  EXPECT_LT(amax(rand({kCount}, {DType::bf16, device()})).item<double>(), 1);
  const Tensor dice = randint(1, 7, {kCount}, {DType::i32, device()});
  EXPECT_CLOSE(stack({amin(dice), amax(dice)}), {1, 6});
}

TEST(RandomNumbers, NormalsInFloat32AreThoseOfFloat64) {
  constexpr int64_t kCount = 1000003;
  Generator first(5), second(5);
  const Tensor errors = to(randn({kCount}, first), DType::f64) - randn({kCount}, second, DType::f64);
  EXPECT_LT(amax(abs(errors)).item<double>(), 3e-7);
}

TEST_P(TensorsOnDevice, TooLargeIsAnErrorAndTheLibraryGoesOn) {
  EXPECT_REFUSED(empty({int64_t{1} << 45}, device()), "cannot allocate", "memory limit");
  EXPECT_REFUSED(expand(ones({}, device()), {int64_t{1} << 45}).to_vector<float>(), "cannot allocate");
  const int64_t limit = memory_limit(device());
  set_memory_limit(memory_stats(device()).allocated + 10000, device());
  EXPECT_REFUSED(ones({5000}, device()), "memory limit");
  EXPECT_EQ(sum(ones({500}, device())).item<int>(), 500);
  set_memory_limit(limit, device());
}

TEST_P(TensorsOnDevice, FreedMemoryIsReused) {
  set_memory_checks(false);
  empty_cache(device());
  const int64_t before = memory_stats(device()).allocated;
  const void* first = empty({1 << 20}, device()).data_ptr();
  EXPECT_GE(memory_stats(device()).cached, 4 << 20);
  EXPECT_EQ(empty({1 << 20}, device()).data_ptr(), first);
  empty_cache(device());
  EXPECT_EQ(memory_stats(device()).cached, 0);
  EXPECT_EQ(memory_stats(device()).allocated, before);
}

TEST_P(TensorsOnDevice, RandomChainsOfViewsReadTheRightElements) {
  const auto below = [](int64_t limit) { return randint(0, limit, {}).item<int>(); };
  for (int trial = 0; trial < 100; ++trial) {
    Tensor view = reshape(arange(360, {DType::i32, device()}), {3, 4, 5, 6}), copy = clone(view);
    for (int step = 0; step < 5; ++step) {
      const int a = below(4), b = below(4), kind = below(3), begin = below(2), stride = 1 + below(2);
      const auto apply = [&](const Tensor& x) {
        if (kind == 0) return transpose(x, a, b);
        if (kind == 1) return slice(x, a, begin, 99, stride);
        return unsqueeze(flatten(x, a % 3, a % 3 + 1), b);
      };
      view = apply(view);
      copy = clone(apply(copy));
    }
    ASSERT_EQ(view.to_vector<int>(), copy.to_vector<int>()) << trial;
  }
}

}  // namespace
}  // namespace lacuna::test
