// A CapturedStep equals its function, or refuses. On the CPU it only calls the function.

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(Replaying);

/// A parameter that SGD halves with each step.
struct Model {
  explicit Model(Device device) : w(full({1}, 64, device).requires_grad(true)) {}

  Tensor forward_and_backward() const {
    Tensor loss = w * w;
    backward(loss);
    return loss;
  }

  const Tensor w;
  nn::SGD optimizer{TensorMap{{"w", w}}, {.learning_rate = 0.25}};
};

TEST_P(Replaying, ABackwardPassAloneDeliversItsGradients) {
  Model model(device());
  CapturedStep step(device(), [&] { return model.forward_and_backward(); });
  Tensors losses, held;
  for (int i = 0; i < 5; ++i) {
    model.optimizer.zero_grad();
    losses.push_back(step());
    held.push_back(model.w.grad());
    model.optimizer.step();
  }
  EXPECT_CLOSE(cat(losses), {4096, 1024, 256, 64, 16});
  EXPECT_CLOSE(cat(held), {128, 64, 32, 16, 8});
}

TEST_P(Replaying, TwoStepsMayShareTheWork) {
  Model model(device());
  CapturedStep first(device(), [&] { return model.optimizer.zero_grad(), model.forward_and_backward(); });
  CapturedStep second(device(), [&] { return model.optimizer.step(), Tensor(); });
  for (int i = 0; i < 5; ++i) first(), second();
  EXPECT_CLOSE(model.w, {2});
}

TEST_P(Replaying, StateThatTheSecondCallMakesIsNotResetByEachReplay) {
  const Tensor w = learnable({0}), other = learnable({0});
  nn::SGD optimizer({w, other}, {.learning_rate = 1, .momentum = 1});
  int calls = 0;
  CapturedStep step(device(), [&] {
    optimizer.zero_grad();
    backward(++calls > 1 ? other - w : -other);
    optimizer.step();
    return detach(w);
  });
  for (int i = 0; i < 4; ++i) step();
  EXPECT_CLOSE(step(), {10});
}

TEST_P(Replaying, WhatTheStepSetsIsSetAgain) {
  const Tensor w = learnable({1});
  nn::Dropout layer(0.5);
  CapturedStep step(device(), [&] {
    layer.eval();
    return layer(w.requires_grad(false)) * 2;
  });
  for (int i = 0; i < 4; ++i) {
    layer.train();
    w.requires_grad(true);
    EXPECT_CLOSE(step(), {2});
    EXPECT_FALSE(layer.is_training() || w.requires_grad());
  }
}

class ReplayingOnAGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  }

  /// Calls `before` and then the step, three times.
  static void run(const std::function<void()>& step, const std::function<void()>& before = [] {}) {
    CapturedStep captured(Device::cuda(), [&] { return step(), Tensor(); });
    for (int i = 0; i < 3; ++i) before(), captured();
  }
};

TEST_F(ReplayingOnAGpu, RefusesHalfOfATrainingStep_cuda) {
  Model model(Device::cuda());
  const auto gradients = [&] { model.optimizer.zero_grad(), model.forward_and_backward(); };
  EXPECT_REFUSED(run([&] { model.optimizer.step(); }, gradients), "CapturedStep", "all inside the step");
  EXPECT_CLOSE(model.w, {16});

  Tensor loss;
  double factor = 0;
  const auto forward = [&] { model.optimizer.zero_grad(), loss = model.w * ++factor; };
  EXPECT_REFUSED(run([&] { backward(loss); }, forward), "recorded outside the CapturedStep");
  EXPECT_FALSE(model.w.grad().defined());
}

TEST_F(ReplayingOnAGpu, RefusesSeedsAndGeneratorsOfItsOwn_cuda) {
  EXPECT_REFUSED(run([] { manual_seed(1), rand({2}, Device::cuda()); }), "seeding a generator");
  const auto draw = [] {
    Generator own(1);
    rand({2}, own, Device::cuda());
  };
  EXPECT_REFUSED(run(draw), "a Generator that it then destroyed");
}

TEST_F(ReplayingOnAGpu, RefusesTensorsThatAreReplacedOrOnTheCpu_cuda) {
  Tensor x = ones({2}, Device::cuda());
  const Tensor on_cpu = ones({});
  EXPECT_REFUSED(run([&] { x = x + 1; }), "has been replaced");
  EXPECT_REFUSED(run([&] { sum(x); }, [&] { x = ones({2}, Device::cuda()); }), "has been replaced");
  EXPECT_REFUSED(run([&] { on_cpu += 1; }), "changes a tensor on the CPU");
  EXPECT_REFUSED(run([&] { x *= on_cpu.item<double>(); }, [&] { on_cpu += 1; }), "on the CPU that the step reads");
}

TEST_F(ReplayingOnAGpu, NeverGoesOnWithAnOldBatchPatternOrNumber_cuda) {
  const Tensor data = randn({2, 8, 4}, Device::cuda());
  const Tensors batches{clone(data[0]), clone(data[1])};
  const std::array pairs{patterns::causal(8), patterns::window(8, 1)};
  Tensor batch;
  Pattern pattern = pairs[0];
  int i = 0;
  // The call that is refused, when `i` becomes 1 and `change` runs just before this one.
  const auto refused_at = [&](int call, const std::function<void()>& change, const std::function<Tensor()>& work) {
    i = 0, batch = clone(data[0]), pattern = pairs[0];
    change();
    CapturedStep step(Device::cuda(), work);
    for (int calls = 1; calls < 20; ++calls) {
      if (calls == call) i = 1, change();
      if (refuses([&] { step(); }, {"has been replaced", "as an argument"})) return calls;
    }
    return 0;
  };
  const auto attend = [&] { return attention(batch, batch, batch, pattern); };
  for (const int call : {3, 6, 11}) {
    EXPECT_EQ(refused_at(call, [&] { batch = data[i]; }, attend), call);
    EXPECT_EQ(refused_at(call, [&] { batch = batches[i]; }, attend), call);
    EXPECT_EQ(refused_at(call, [&] { pattern = pairs.at(i); }, attend), call);
    EXPECT_EQ(refused_at(call, [&] { pattern = patterns::causal(8); }, attend), 0);
  }
  const std::vector<std::function<Tensor()>> by_number{
      [&] { return sum(data[i]); },
      [&] { return sum(batches[i]); },
      [&] { return sum((data * 2)[i]); },
      [&] { return batch / (i + 1); },
      [&] { return i == 0 ? relu(batch) : tanh(batch); },
      [&] { return dropout(batch, 0.1 * (i + 1)); },
      [&] { return tensor({i, 7}, Device::cuda()); },
      [&] { return arange(i, i + 3, 1, {DType::i64, Device::cuda()}); },
      [&] { return attention(batch, batch, batch, patterns::window(8, i + 1)); },
      [&] { return attention(batch, batch, batch, {.scale = i + 1}); }};
  for (const auto& work : by_number) {
    EXPECT_EQ(refused_at(3, [] {}, work), 3);
    EXPECT_EQ(refused_at(6, [] {}, work), 8);
    EXPECT_EQ(refused_at(0, [] {}, work), 0);
  }
}

TEST_F(ReplayingOnAGpu, RefusesToAppendToACacheAtOnePlaceForEver_cuda) {
  const NoGrad no_grad;
  nn::KVCache cache;
  cache.append(ones({100, 4}, Device::cuda()));
  EXPECT_REFUSED(run([&] { cache.append(ones({1, 4}, Device::cuda())); }), "CapturedStep");
}

TEST_F(ReplayingOnAGpu, RefusesAModelThatHasChanged_cuda) {
  const Tensor x = ones({2}, Device::cuda());
  const auto after = [&](const std::function<void(nn::Linear&, nn::Dropout&)>& change) {
    nn::Linear layer(2, 2);
    nn::Dropout drop(0.5);
    layer.to(Device::cuda());
    int calls = 0;
    run([&] { layer.zero_grad(), backward(sum(drop(layer(x)))); },
        [&] { ++calls == 3 ? change(layer, drop) : void(); });
  };
  EXPECT_NO_THROW(after([](auto& /*layer*/, auto& drop) { drop.eval(), drop.train(); }));
  EXPECT_REFUSED(after([](auto& /*layer*/, auto& drop) { drop.eval(); }), "eval()");
  EXPECT_REFUSED(after([](auto& layer, auto& /*drop*/) { layer.bias.requires_grad(false); }), "frozen");
  EXPECT_REFUSED(after([](auto& layer, auto& /*drop*/) { layer.to(DType::f64); }), "converted");
  EXPECT_REFUSED(after([](auto& layer, auto& /*drop*/) { register_hook(layer.bias, Hook(relu)); }), "hooks");
}

}  // namespace
}  // namespace lacuna::test
