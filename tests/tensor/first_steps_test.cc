// What a newcomer from PyTorch writes first.

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(FirstSteps);

TEST_P(FirstSteps, EqualityIsElementwise) {
  const Tensor x = constant({1, 2, 3}), y = constant({1, 0, 3});
  EXPECT_CLOSE(x == y, {1, 0, 1});
  EXPECT_CLOSE(x != y, {0, 1, 0});
  EXPECT_CLOSE((x == 2) | (3 == x), {0, 1, 1});
  EXPECT_CLOSE((x != 2) & (3 != x), {1, 0, 0});
  EXPECT_EQ(sum(x == y).item<int>(), 2);
  static_assert(!std::equality_comparable<Tensor>);
}

TEST_P(FirstSteps, OptimizersTakeParametersWithoutNames) {
  const Tensor w = learnable({1}), b = learnable({2});
  backward(w + 2 * b);
  nn::SGD({w}, {.learning_rate = 0.5}).step();
  nn::SGD({w, b}, {.learning_rate = 0.25}).step();
  EXPECT_CLOSE(cat({w, b}), {0.25, 1.5});
  nn::AdamW listed(Tensors{w, b}), braced({w, b});
  const nn::SGD one_group({{.parameters = {{"w", w}}}});
  listed.step();
  braced.step();
  EXPECT_TRUE(listed.state().contains("0.1.steps"));
  EXPECT_EQ(listed.state().size(), braced.state().size());
}

}  // namespace
}  // namespace lacuna::test
