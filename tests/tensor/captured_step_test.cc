#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(Capturing);

/// The losses of some steps, and then the weights.
Tensors train(Device device, DType dtype, bool captures) {
  manual_seed(4);
  nn::TransformerBlock block(32, 2, {.dropout = 0.2});
  nn::StochasticDepth sometimes(0.5);
  block.to(device);
  nn::AdamW optimizer(block.parameters());
  const Pattern pattern = patterns::causal(48);
  const auto step = [&](const Tensor& batch) {
    const auto branch = [&](const Tensor& x) {
      return checkpoint([&](const Tensors& in) { return block(in[0], pattern); }, {x});
    };
    const Tensor loss =
        mean(pow(to(sometimes(batch + rand_like(batch), branch), DType::f32), 2)) * tensor(2.0F, device);
    optimizer.zero_grad();
    backward(loss);
    nn::clip_grad_norm_(block.parameters(), 0.1);
    optimizer.step();
    return loss;
  };
  CapturedStep captured(device, step);
  Tensors results;
  for (int i = 0; i < 14; ++i) {
    const Tensor batch = randn({i == 6 || i > 10 ? 3 : 4, 48, 32}, {dtype, device});
    optimizer.set_learning_rate(0.01 / (i + 1));
    results.push_back(captures ? captured(batch) : detach(step(batch)));
    empty_cache(device);
  }
  for (const auto& [name, parameter] : block.parameters()) results.push_back(parameter);
  return results;
}

TEST_P(Capturing, GivesTheBitsOfPlainSteps) {
  set_deterministic(true);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Tensors plain = train(device(), dtype, false), replayed = train(device(), dtype, true);
    for (std::size_t i = 0; i < plain.size(); ++i)
      EXPECT_TRUE(equal(plain[i], replayed[i])) << dtype << ", result " << i;
  }
}

TEST_P(Capturing, KeepsWhatItReadsAndGivesItsMemoryBack) {
  const int64_t before = memory_stats(device()).allocated;
  {
    CapturedStep step(device(), [](const Tensor& x) {
      return sum(attention(x, x, x, patterns::causal(64))) * tensor(1.0F, x.device());
    });
    for (int i = 1; i < 8; ++i) {
      const Tensor litter = zeros({64, 8}, device());
      EXPECT_CLOSE(step(full({64, 8}, i)), {512.0 * i});
    }
  }
  EXPECT_EQ(memory_stats(device()).allocated, before);
}

TEST_P(Capturing, TakesEachCallsInputs) {
  const Tensor data = to(reshape(arange(20), {20, 1}), {DType::f32, device()});
  int runs = 0;
  CapturedStep step(device(), [&](const Tensor& x, const Tensor& y) {
    ++runs;
    x += 1;
    return sum(x * y);
  });
  for (int i = 0; i < 20; ++i) EXPECT_CLOSE(step(data[i], tensor({2.0F})), {2.0 * i + 2});
  EXPECT_EQ(runs, device().is_cuda() ? 6 : 20);
  EXPECT_CLOSE(data[3], {3});
  EXPECT_REFUSED(step(data[0]), "takes 2 tensors, but was given 1");
  EXPECT_REFUSED(step(data[0], Tensor()), "undefined");
  EXPECT_REFUSED(step(data[0], learnable({1})), "requires a gradient");
}

TEST_P(Capturing, AVariableThatTheStepAssignsSeesEachReplay) {
  Tensor doubled;
  CapturedStep step(device(), [&](const Tensor& x) { return sum(doubled = x * 2); });
  for (int i = 0; i < 12; ++i) {
    step(full({i == 9 ? 2 : 1}, i));
    EXPECT_CLOSE(doubled[0], {2.0 * i});
  }
}

TEST_P(Capturing, TakesNoMoreMemoryAsItIsCapturedAgain) {
  nn::MLP model(64, 256, 64);
  model.to(device());
  nn::AdamW optimizer(model.parameters());
  CapturedStep step(device(), [&](const Tensor& x) {
    optimizer.zero_grad();
    backward(mean(model(x)));
    optimizer.step();
    return Tensor();
  });
  const Tensor x = randn({128, 64}, device());
  step(x), step(x);
  const int64_t before = memory_stats(device()).allocated;
  for (int i = 0; i < 70; ++i) step(x);
  EXPECT_LE(memory_stats(device()).allocated, before);
}

TEST_P(Capturing, AReplayCountsAsAWrite) {
  const Tensor w = learnable({1, 2});
  CapturedStep step(device(), [&] {
    const NoGrad no_grad;
    return w += 1;
  });
  step();
  step();
  const Tensor loss = sum(w * w);
  EXPECT_CLOSE(step(), {4, 5});
  EXPECT_REFUSED(backward(loss), "changed in place");
}

TEST(CapturingOnAGpu, RefusesWhatAReplayCannotRepeat_cuda) {
  if (cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
  const Device gpu = Device::cuda();
  const Tensor w = ones({2}, gpu).requires_grad(true);
  nn::SGD optimizer(TensorMap{{"w", w}});
  const std::map<std::string, std::function<void()>> faults{{"reading a value", [&] { sum(w).item<float>(); }},
                                                            {"on the CPU", [] { rand({1}); }},
                                                            {"zero_grad()", [&] { backward(sum(w)); }},
                                                            {"learning rate", [&] { optimizer.set_learning_rate(1); }}};
  for (const auto& fault : faults) {
    CapturedStep step(gpu, [&] { return fault.second(), Tensor(); });
    step();
    EXPECT_REFUSED(step(), fault.first);
    EXPECT_CLOSE(w * 2, {2, 2});
  }
  EXPECT_NE(cuda_stream(gpu), nullptr);
  EXPECT_REFUSED(cuda_stream(Device::cpu()), "not a GPU");
}

TEST_P(Capturing, AUsersLayerCanKeepStateOnTheHost) {
  int count = 0;
  double factor = 2;
  CapturedStep step(device(), [&](const Tensor& x) {
    before_replays(&factor, [&, seen = factor] { return factor == seen; }, "the factor has changed");
    is_capturing() ? after_replays(&count, [&] { ++count; }) : void(++count);
    return x * factor;
  });
  for (int call = 0; call < 6; ++call) EXPECT_CLOSE(step(constant({1})), std::vector{2.0});
  EXPECT_EQ(count, 6);
  factor = 3;
  if (device().is_cuda()) {
    EXPECT_REFUSED(step(constant({1})), "the factor has changed");
  }
}

}  // namespace
}  // namespace lacuna::test
