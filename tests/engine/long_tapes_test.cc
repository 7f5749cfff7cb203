// Long and wide tapes need neither a deep stack nor quadratic room.

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

constexpr int kLinks = 200000;

/// Builds a chain with `next`, drops it, and checks that all of it was freed.
void expect_freed(const std::function<Tensor(const Tensor& before, const std::shared_ptr<int>& token)>& next) {
  set_memory_checks(false);
  const auto token = std::make_shared<int>();
  {
    Tensor x = tensor(1.0).requires_grad(true);
    for (int i = 0; i < kLinks; ++i) x = next(x, token);
    EXPECT_GT(token.use_count(), kLinks);
  }
  EXPECT_EQ(token.use_count(), 1);
}

TEST(LongChains, OfCheckpointsThatCaptureTheTensorBeforeAreFreed) {
  expect_freed([](const Tensor& before, const auto& token) {
    return checkpoint([before, token](const Tensors& /*in*/) { return tanh(before); }, {});
  });
}

TEST(LongChains, OfRulesThatCaptureTheTensorBeforeAreFreed) {
  expect_freed([](const Tensor& before, const auto& token) {
    return record("same", tensor(1.0), {before}, {}, [before, token](const RuleContext& c) { return Tensors{c.grad}; });
  });
}

TEST(LongChains, OfHooksThatCaptureTheLeafBeforeAreFreed) {
  expect_freed([](const Tensor& before, const auto& token) {
    Tensor leaf = tensor(1.0).requires_grad(true);
    register_hook(leaf, [before, token](const Tensor& gradient) { return gradient * before; });
    return leaf;
  });
}

TEST(WideTapes, ArePrintedAndDrawnInLinearRoom) {
  constexpr std::size_t kLosses = 8000;
  const Tensor x = tensor(1.0).requires_grad(true);
  Tensors losses(kLosses);
  for (Tensor& loss : losses) loss = x * 2;
  const Tape tape(sum(stack(losses)));
  const std::string table = printed(tape);
  EXPECT_LT(table.size(), 300 * kLosses);
  EXPECT_THAT(table, testing::HasSubstr("#15998, #15999  [8000]"));
  for (const std::string& picture : {to_dot(tape), to_svg(tape), to_html(tape)})
    EXPECT_LT(picture.size(), 1000 * kLosses);
}

TEST(WideTapes, AnOpWithManyInputsAndOutputsIsDrawnInLinearRoom) {
  constexpr std::size_t kWidth = 1000;
  Tensors inputs(kWidth);
  for (Tensor& input : inputs) input = tensor(1.0).requires_grad(true);
  const Tape tape(record("wide", inputs, inputs, {}, [](const RuleContext& c) { return c.grads; })[0]);
  for (const std::string& picture : {to_dot(tape), to_svg(tape), to_html(tape)})
    EXPECT_LT(picture.size(), 3000 * kWidth);
}

}  // namespace
}  // namespace lacuna::test
