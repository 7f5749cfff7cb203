// These also run by themselves under ThreadSanitizer.

#include <atomic>
#include <thread>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

constexpr int kThreads = 4, kRounds = 5;

LACUNA_DEVICE_SUITE(Concurrent);

void on_threads(const std::function<void()>& work) {
  // ThreadSanitizer cannot see how OpenMP's threads wait for each other, so each kernel stays on its caller's.
  const int usual = num_threads();
  set_num_threads(1);
  set_memory_checks(false);
  {
    std::vector<std::jthread> threads(kThreads);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int round = 0; round < kRounds; ++round) work();
      });
    }
  }
  set_num_threads(usual);
}

TEST_P(Concurrent, GraphsShareLeavesModulesAndFreshPatterns) {
  nn::TransformerBlock block(16, 2);
  block.to(device());
  const Tensor x = randn({40, 16}, device()).requires_grad(true), upstream = randn_like(x);
  const auto window = [] { return patterns::causal(40) & patterns::window(40, 20); };
  const auto graph = [] { return Pattern::from_coo(arange(40), arange(39, -1, -1), {40, 40}); };
  const auto forward = [&](const Pattern& near, const Pattern& far) {
    const Tensor h = checkpoint([&](const Tensors& in) { return block(in[0], near); }, {x});
    return attention(h, h, h, far) + spmm(softmax(sddmm(h, h, BlockPattern(near, 16))), h) + spmm(sddmm(h, x, far), h);
  };
  const Tensor once = grad(forward(window(), graph()), {x}, {.seed = upstream})[0];

  std::atomic<int> calls{0};
  register_hook(x, [&](const Tensor& /*gradient*/) { ++calls; });
  const Pattern near = window(), far = graph();
  on_threads([&] {
    backward(forward(near, far), {.seed = upstream});
    static_cast<void>(x.grad());
  });
  EXPECT_CLOSE(x.grad(), once * (kThreads * kRounds));
  EXPECT_EQ(calls, kThreads * kRounds);
}

TEST_P(Concurrent, ModesAndRandomReplaysStayOnTheirThread) {
  const Tensor x = ones({64}, device()).requires_grad(true);
  std::atomic<int> wrong{0};
  on_threads([&] {
    const Tensor y = checkpoint([](const Tensors& in) { return dropout(in[0], 0.5); }, {x});
    wrong += equal(grad(sum(y), {x})[0], y) ? 0 : 1;
    const NoGrad no_grad;
    wrong += (x * 2).requires_grad() ? 1 : 0;
  });
  EXPECT_EQ(wrong, 0);
  EXPECT_EQ(default_generator().draws(), kThreads * kRounds);
}

}  // namespace
}  // namespace lacuna::test
