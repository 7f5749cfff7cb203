// Checking a model leaves it as it was.

#include <lacuna/inspect/matchers.h>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using Function = std::function<Tensor(const Tensor&)>;

LACUNA_DEVICE_SUITE(NoTrace);

void run_every_check(const Function& f, const Tensor& x) {
  EXPECT_TRUE(gradcheck(f, std::tuple(x), {.second_order = true}));
  EXPECT_GT(dependencies(f, x).nnz(), 0);
}

TEST_P(NoTrace, InTheStatisticsOfBatchNorm) {
  for (const DType dtype : {DType::f32, DType::f64}) {
    for (const bool is_training : {true, false}) {
      nn::BatchNorm norm(3);
      norm.to(device());
      norm.to(dtype);
      norm.train(is_training);
      const Tensor x = 8 + randn({4, 3}, {dtype, device()});
      TensorMap before;
      for (const auto& [name, value] : norm.state_dict()) before[name] = clone(detach(value));
      EXPECT_TRUE(gradcheck([&](const Tensors& in) { return norm(in[0]); }, {x}, norm));
      run_every_check([&](const Tensor& in) { return norm(in); }, x);
      for (const auto& [name, value] : norm.state_dict()) EXPECT_TRUE(equal(value, before[name])) << name;
    }
  }
}

TEST_P(NoTrace, InWhatTheFunctionWritesAndThenUses) {
  const Tensor x = randn({3, 2}, device()), w = learnable({1, 2}), scale = constant({2, 3}), calls = indices({0});
  const Tensor earlier = sum(w * scale);
  const auto f = [&](const Tensor& in) {
    select(scale, 0, 0) *= 2;
    calls += 1;
    return in * in * scale * to(calls, in.dtype());
  };
  run_every_check(f, x);
  EXPECT_REFUSED(dependencies([&](const Tensor& in) { return matmul(f(in), in); }, x), "matmul");
  EXPECT_CLOSE(scale, {2, 3});
  EXPECT_CLOSE(calls, {0});
  backward(earlier);
  EXPECT_CLOSE(w.grad(), {2, 3});
}

TEST_P(NoTrace, InGradients) {
  const Tensor x = randn({3, 2}, device()), w = learnable({1, 2}), other = learnable({3});
  w.set_grad(constant({5, 6}));
  const auto f = [&](const Tensor& in) {
    backward(sum(w * other));
    return in * w;
  };
  run_every_check(f, x);
  EXPECT_CLOSE(w.grad(), {5, 6});
  EXPECT_FALSE(other.grad().defined());
}

TEST_P(NoTrace, InGenerators) {
  const Tensor x = randn({3, 2}, device());
  const Generator before = default_generator();
  Generator own(5);
  const auto f = [&](const Tensor& in) {
    Generator local(6);
    const Tensor noise = rand_like(in) + rand(in.shape(), own, in.options()) + rand(in.shape(), local, in.options());
    manual_seed(7);
    return in * noise;
  };
  run_every_check(f, x);
  EXPECT_EQ(default_generator().seed(), before.seed());
  EXPECT_EQ(default_generator().draws(), before.draws());
  EXPECT_EQ(own.draws(), 0);
}

TEST_P(NoTrace, InACache) {
  nn::TransformerBlock block(8, 2);
  block.to(device());
  const NoGrad no_grad;
  const Tensor x = randn({1, 4, 8}, device());
  nn::KVCache cache;
  block(randn({1, 3, 8}, device()), patterns::causal(3), &cache);
  const Pattern after_three = patterns::from_predicate(4, 7, [](int64_t i, int64_t j) { return j <= i + 3; });
  const auto decode = [&](const Tensor& in) { return block(in, after_three, &cache); };
  const Tensor expected = decode(x);
  cache.truncate(3);
  EXPECT_THAT(decode, DependsExactlyOn(patterns::causal(4), x));
  const auto start_again = [&](const Tensor& in) {
    cache.truncate(0);
    return block(in, patterns::causal(4), &cache);
  };
  EXPECT_THAT(start_again, DependsExactlyOn(patterns::causal(4), x));
  EXPECT_EQ(cache.size(), 3);
  EXPECT_TRUE(equal(decode(x), expected));
}

}  // namespace
}  // namespace lacuna::test
