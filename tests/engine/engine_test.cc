#include <pthread.h>

#include <cerrno>
#include <thread>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

Tensor leaf(double value) { return tensor(value).requires_grad(true); }
Tensor leaf(const std::vector<double>& values) { return tensor(values).requires_grad(true); }

TEST(Tape, FanOutAccumulatesAndAKeptTapeRunsAgain) {
  const Tensor x = leaf(3), h = 2 * x, loss = h * h;
  EXPECT_FALSE(x.grad().defined());
  backward(loss, {.retain_graph = true});
  const Tensor first = x.grad();
  backward(loss);
  EXPECT_EQ(first.item<double>(), 24);
  EXPECT_EQ(x.grad().item<double>(), 48);
  EXPECT_REFUSED(backward(loss), "freed", "retain_graph", "engine_test.cc");
  EXPECT_EQ(x.grad().item<double>(), 48);
}

TEST(Tape, AMillionNodesNeedNoStack) {
  const auto run = [](void* /*unused*/) -> void* {
    set_memory_checks(false);
    const Tensor x = leaf(0);
    for (const bool walks : {true, false}) {
      Tensor y = x;
      for (int i = 0; i < (walks ? 1000000 : 100000); ++i) y = walks ? y + 1 : y * x;
      if (walks) backward(y);
    }
    EXPECT_EQ(x.grad().item<double>(), 1);
    return nullptr;
  };
  pthread_attr_t small_stack;
  pthread_attr_init(&small_stack);
  pthread_t thread{};
  // The stack also holds the libraries' thread-local data, so this takes the least multiple of 256 KB that has room.
  int status = EINVAL;
  for (std::size_t size = 1 << 18; status == EINVAL && size <= 1 << 22; size += 1 << 18) {
    pthread_attr_setstacksize(&small_stack, size);
    status = pthread_create(&thread, &small_stack, run, nullptr);
  }
  ASSERT_EQ(status, 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&small_stack);
}

TEST(Tape, AForwardPassFreesItself) {
  const Tensor x = randn({1000}).requires_grad(true);
  const int64_t before = memory_stats().allocated;
  {
    const Tensor y = tanh(exp(x));
    y.retain_grad();
    const Tensor z = clone(y);
    z *= sin(z);
    EXPECT_GT(memory_stats().allocated, before);
    static_cast<void>(grad(sum(y * y), {x}, {.create_graph = true}));
  }
  EXPECT_EQ(memory_stats().allocated, before);
}

TEST(Tape, ListsOpsWithTheirLines) {
  const Tensor x = leaf({1, 2});
  const int line = __LINE__ + 1;
  const Tensor loss = sum(exp(x) * 2);
  const Tape tape(loss);
  ASSERT_EQ(tape.size(), 3);
  for (const TapeEntry& entry : tape) EXPECT_EQ(entry.location.line, line) << entry.name;
  EXPECT_EQ(tape.begin()->saved_bytes, 16);
  EXPECT_THAT(printed(tape), testing::ContainsRegex("0 +exp +leaf0 +.2. +16 +tests/engine/engine_test.cc"));
  EXPECT_EQ(Tape(x).size(), 0);
}

TEST(Gradients, StoredOnesAliasNothing) {
  const Tensor a = leaf({1, 2}), b = leaf({3, 4}), seed = tensor({5.0, 6.0});
  backward(a + b, {.seed = seed});
  fill_(a.grad(), 0);
  EXPECT_CLOSE(b.grad(), {5, 6});
  EXPECT_CLOSE(seed, {5, 6});
  EXPECT_FALSE(b.grad().requires_grad());
}

TEST(Gradients, ANonLeafKeepsOneOnlyIfAsked) {
  const Tensor x = leaf(2), kept = x * x, other = kept * 3;
  kept.retain_grad();
  backward(other);
  EXPECT_EQ(kept.grad().item<double>(), 3);
  EXPECT_REFUSED(other.grad(), "retain_grad");
}

TEST(Gradients, GradReachesInnerTensorsAndStoresNothing) {
  const Tensor x = leaf(2), unused = leaf(1), h = x * x;
  const Tensors found = grad(h * h, {h, x, unused});
  EXPECT_CLOSE(stack(found), {8, 32, 0});
  EXPECT_FALSE(x.grad().defined());
}

TEST(Gradients, ThirdDerivatives) {
  const Tensor x = leaf(2);
  Tensor y = pow(x, 4);
  for (int order = 0; order < 3; ++order) y = grad(y, {x}, {.create_graph = true})[0];
  EXPECT_DOUBLE_EQ(y.item<double>(), 48);
}

TEST(Gradients, DetachAndNoGradCutTheFlow) {
  const Tensor x = leaf(3);
  backward(x * detach(x));
  EXPECT_EQ(x.grad().item<double>(), 3);
  const NoGrad no_grad;
  EXPECT_REFUSED(backward(x * x), "does not require a gradient");
  std::jthread([&] { EXPECT_TRUE((x * x).requires_grad()); }).join();
}

TEST(Gradients, TheSeedMustFit) {
  const Tensor y = leaf({1, 2}) * 2;
  EXPECT_REFUSED(backward(y), "[2]", "seed");
  EXPECT_REFUSED(backward(y, {.seed = ones({2})}), "f32", "f64");
  EXPECT_REFUSED(grad(sum(y), {tensor(1.0)}), "input 0");
}

TEST(CustomOps, RecordSeveralOutputs) {
  const Tensor x = leaf(3), frozen = tensor(2.0);
  const Tensors outs =
      record("two_scalings", {detach(x) * 2, detach(x) * 5, tensor(1)}, {x, frozen}, {}, [](const RuleContext& c) {
        EXPECT_FALSE(c.needs(1));
        return Tensors{c.grads[0] * 2 + c.grads[1] * 5, {}};
      });
  EXPECT_FALSE(outs[2].requires_grad());
  backward(outs[1]);
  EXPECT_EQ(x.grad().item<double>(), 5);
}

TEST(CustomOps, AFaultyRuleIsNamedAndChangesNothing) {
  const Tensor x = leaf({1, 2});
  const auto loss_through = [&](const GradientRule& rule) {
    return sum(record("mine", detach(x), {x}, {}, rule)) + sum(x);
  };
  EXPECT_REFUSED(backward(loss_through(nullptr)), "mine", "no gradient rule", "engine_test.cc");
  EXPECT_REFUSED(backward(loss_through([](const RuleContext& c) { return Tensors{sum(c.grad)}; })), "mine", "[] f64",
                 "[2] f64");
  EXPECT_REFUSED(backward(loss_through([](const RuleContext& /*c*/) { return Tensors(); })),
                 "0 gradients for 1 inputs");
  EXPECT_FALSE(x.grad().defined());
  EXPECT_TRUE(is_grad_enabled());
}

TEST(InPlace, ChangingASavedTensorIsAnError) {
  const Tensor x = leaf({1, 2}), y = exp(x), loss = sum(y);
  fill_(slice(detach(y), 0, 0, 1), 0);
  EXPECT_REFUSED(backward(loss), "exp", "changed in place");
}

TEST(InPlace, ATensorThatNoRuleNeedsMayChange) {
  const Tensor x = leaf({1, 2}), h = x * 1, loss = sum(h * tensor({3.0, 4.0}));
  h += 1;
  backward(loss);
  EXPECT_CLOSE(x.grad(), {3, 4});
}

TEST(InPlace, RecordedWritesRefuseLeavesViewsAndOverlaps) {
  const Tensor x = leaf({1, 2}), h = x * 1, older = slice(h, 0, 0, 1);
  EXPECT_REFUSED(x += 1, "learnable leaf");
  EXPECT_REFUSED(older += 1, "view");
  EXPECT_REFUSED(fill_(expand(tensor(1.0), {2}), 0), "overlap");
  EXPECT_REFUSED(h += ones({2, 2}, DType::f64), "[2, 2]");
  EXPECT_CLOSE(h, {1, 2});
  h *= 2;
  EXPECT_REFUSED(older * 1, "take the view again");
}

TEST(InPlace, AConstantThatTakesInALearnableJoinsTheTape) {
  const Tensor x = leaf({1, 2}), total = zeros({2}, DType::f64), older = reshape(total, {1, 2});
  total += x * x;
  backward(sum(total));
  EXPECT_CLOSE(x.grad(), {2, 4});
  EXPECT_REFUSED(sum(older), "take the view again");
}

TEST(InPlace, ResultsOfOpsAreNotViews) {
  const Tensor x = randn({2, 3, 16}).requires_grad(true), weight = randn({4, 16}), row = select(weight, 0, 0);
  for (const Tensor& result : {sum(x, 1), matmul(x, row), linear(row, weight), softmax(x, 0), attention(x, x, x),
                               embedding(arange(2), weight)}) {
    EXPECT_NO_THROW(result += sum(x));
  }
}

TEST(InPlace, UnderNoGradWritesGoThroughViewsAndMayOverlap) {
  const Tensor x = leaf({1, 2, 3, 4});
  const NoGrad no_grad;
  slice(x, 0, 1, 4) += slice(x, 0, 0, 3);
  EXPECT_CLOSE(x, {1, 3, 5, 7});
}

TEST(Anomalies, TheFirstOpIsNamedWithItsLineAndElement) {
  const DetectAnomaly checks;
  const Tensor x = leaf({1, -1});
  EXPECT_REFUSED(exp(log(x)), "log: the result has a NaN at element [1]", printed("engine_test.cc:", __LINE__));
  EXPECT_REFUSED(backward(sum(sqrt(x + 1))), "sqrt: a gradient has an infinity at element [1]");
  EXPECT_CLOSE(softmax(x + tensor({0.0, -kInf})), {1, 0});
}

}  // namespace
}  // namespace lacuna::test
