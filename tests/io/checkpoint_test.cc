#include <malloc.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

namespace fs = std::filesystem;

LACUNA_DEVICE_SUITE(Checkpoints);

template <class Optimizer>
struct Training {
  template <class Options>
  Training(Device device, const Options& options, DType dtype = DType::f32) : optimizer(model.parameters(), options) {
    model.to(dtype);
    model.to(device);
  }

  void steps(int count) {
    for (int i = 0; i < count; ++i) {
      optimizer.zero_grad();
      backward(mean(pow(model(randn({4, 8}, model.norm1.weight.options()), pattern), 2)));
      nn::clip_grad_norm_(model.parameters(), 1);
      optimizer.step();
      optimizer.set_learning_rate(optimizer.learning_rate() * 0.99);
    }
  }

  nn::TransformerBlock model{8, 2, {.dropout = 0.2}};
  Optimizer optimizer;
  Pattern pattern = patterns::causal(4);
};

bool same(const TensorMap& a, const TensorMap& b) {
  return std::ranges::equal(
      a, b, [](const auto& x, const auto& y) { return x.first == y.first && equal(x.second, y.second); });
}

template <class Optimizer, class Options>
void expect_exact_resumption(Device device, DType dtype, const Options& options) {
  const fs::path path = fresh_folder() / "run.safetensors";
  Training<Optimizer> whole(device, options, dtype), resumed(device, options, dtype);
  whole.steps(10);
  save_checkpoint(path, whole.model, whole.optimizer);
  whole.steps(10);
  resumed.steps(1);
  load_checkpoint(path, resumed.model, resumed.optimizer);
  resumed.steps(10);
  EXPECT_TRUE(same(whole.model.parameters(), resumed.model.parameters()));
  EXPECT_TRUE(same(whole.optimizer.state(), resumed.optimizer.state()));
}

TEST_P(Checkpoints, ResumeBitForBit) {
  set_deterministic(true);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    expect_exact_resumption<nn::AdamW>(device(), dtype, nn::AdamWOptions{});
    expect_exact_resumption<nn::SGD>(device(), dtype, nn::SGDOptions{.momentum = 0.9});
    expect_exact_resumption<nn::SGD>(device(), dtype, nn::SGDOptions{});
  }
}

TEST_P(Checkpoints, MasterCopiesAreRestoredUnderAReplayAndSuitAnyDtype) {
  const fs::path path = fresh_folder() / "run.safetensors";
  const auto rule = [](const nn::ParameterUpdate& update) { update.parameter -= update.learning_rate; };
  nn::RMSNorm model(1);
  model.to(DType::bf16), model.to(device());
  nn::CustomOptimizer optimizer(model.parameters(), rule, {.learning_rate = 0x1p-12});
  CapturedStep step(device(), [&] {
    optimizer.zero_grad();
    backward(sum(model.weight));
    optimizer.step();
    return Tensor();
  });
  for (int i = 0; i < 3; ++i) step();
  save_checkpoint(path, model, optimizer);
  for (int i = 0; i < 3; ++i) step();
  load_checkpoint(path, model, optimizer);
  step();
  EXPECT_EQ(optimizer.state().at("master.0.weight").item<double>(), 1 - 4 * 0x1p-12);

  model.to(DType::f32);
  load_checkpoint(path, model, optimizer);
  optimizer.step();
  EXPECT_EQ(model.weight.item<double>(), 1 - 0x1p-12);
  EXPECT_FALSE(optimizer.state().contains("master.0.weight"));
}

TEST(CheckpointFiles, RefuseOtherSettingsUnlessTheyAreAllowed) {
  const fs::path path = fresh_folder() / "run.safetensors";
  nn::RMSNorm model(1);
  const TensorMap all = model.parameters();
  backward(sum(model.weight));
  const auto expect = [&](nn::Optimizer&& saved, nn::Optimizer&& other, const std::string& setting) {
    saved.step();
    save_checkpoint(path, model, saved);
    EXPECT_REFUSED(load_checkpoint(path, model, other), "run.safetensors", setting, "allow_other_settings");
    EXPECT_REFUSED(other.load(saved.state()), setting);
    EXPECT_FALSE(other.state().contains("0.weight.steps"));
    load_checkpoint(path, model, other, {.allow_other_settings = true});
    EXPECT_CLOSE(other.state().at("0.weight.steps"), {1});
  };
  expect(nn::AdamW(all), nn::AdamW(all, {.beta1 = 0.8}), "beta1 = 0.9, but this one has 0.8");
  expect(nn::AdamW(all), nn::AdamW(all, {.beta2 = 0.99}), "beta2");
  expect(nn::AdamW(all), nn::AdamW(all, {.eps = 0}), "eps");
  expect(nn::AdamW(all), nn::AdamW(all, {.weight_decay = 0}), "0.weight_decay");
  expect(nn::AdamW(all), nn::AdamW({nn::ParameterGroup{all, {}, 2}}), "0.learning_rate_scale");
  expect(nn::SGD(all, {.momentum = 0.9}), nn::SGD(all, {.momentum = 0.5}), "momentum");
  expect(nn::SGD(all, {.momentum = 0.9}), nn::SGD(all, {.momentum = 0.9, .nesterov = true}), "nesterov");
  const auto rule = [](const nn::ParameterUpdate& update) { update.parameter *= 1 - update.weight_decay; };
  expect(nn::CustomOptimizer(all, rule), nn::CustomOptimizer(all, rule, {.weight_decay = 0.5}), "0.weight_decay");
}

TEST_P(Checkpoints, OneThatDoesNotFitChangesNothing) {
  const fs::path path = fresh_folder() / "run.safetensors";
  Training<nn::AdamW> adam(device(), nn::AdamWOptions{.learning_rate = 0.5});
  Training<nn::SGD> sgd(device(), nn::SGDOptions{.momentum = 0.9});
  adam.steps(1);
  save_checkpoint(path, adam.model, adam.optimizer);
  nn::Linear other(8, 8);
  adam.steps(1);
  const Tensor before = clone(sgd.model.mlp.fc1.weight);
  const std::uint64_t draws = default_generator().draws();
  EXPECT_REFUSED(load_checkpoint(path, sgd.model, sgd.optimizer), "run.safetensors", "second_moment");
  EXPECT_REFUSED(load_checkpoint(path, other, adam.optimizer), "no value for bias");
  EXPECT_TRUE(equal(before, sgd.model.mlp.fc1.weight));
  EXPECT_EQ(sgd.optimizer.state().size(), 1);
  EXPECT_CLOSE(adam.optimizer.state().at("0.norm1.weight.steps"), {2});
  EXPECT_EQ(default_generator().draws(), draws);

  load_checkpoint(path, sgd.model);
  EXPECT_FALSE(equal(before, sgd.model.mlp.fc1.weight));
  EXPECT_REFUSED(load_pattern(path), "holds a \"checkpoint\", not a pattern");
  Metadata later = load_safetensors_metadata(path);
  later["lacuna.version"] = "99";
  save_safetensors(path, load_safetensors(path), later);
  EXPECT_REFUSED(load_checkpoint(path), "version \"99\"", "upgrade");
}

TEST_P(Checkpoints, ARunThatHasDivergedLeavesTheGoodFile) {
  struct Masked : nn::BatchNorm {
    Masked() : BatchNorm(2) {}
    const Tensor mask = add_buffer("mask", full({2}, -kInf));
  } model;
  model.to(device());
  nn::AdamW optimizer(model.parameters());
  backward(sum(model.weight));
  optimizer.step();
  const fs::path path = fresh_folder() / "run.safetensors";
  save_checkpoint(path, model, optimizer, {.step = 1, .tensors = {{"best_loss", tensor(kInf)}}});
  const NoGrad no_grad;
  const auto expect_refused = [&](const std::string& name, const Tensor& x, double bad) {
    fill_(x[1], bad);
    EXPECT_REFUSED(save_checkpoint(path, model, optimizer, {.step = 2}), "run.safetensors", name, "diverged");
    EXPECT_EQ(load_checkpoint(path, model, optimizer).step, 1);
  };
  for (const double bad : {kNaN, kInf, -kInf}) {
    for (const char* name : {"weight", "bias", "running_var"}) expect_refused(name, model.state_dict().at(name), bad);
    for (const char* name : {"0.weight.first_moment", "0.weight.second_moment"})
      expect_refused(name, optimizer.state().at(name), bad);
  }
  expect_refused("mask", model.mask, kNaN);
}

TEST_P(Checkpoints, MemoryIsFlatOverTenThousandSteps) {
  set_memory_checks(false);
  Training<nn::AdamW> run(device(), nn::AdamWOptions{});
  run.steps(100);
  const MemoryStats before = memory_stats(device());
  const std::size_t heap = mallinfo2().uordblks;
  run.steps(10000);
  EXPECT_EQ(memory_stats(device()).allocated, before.allocated);
  EXPECT_EQ(memory_stats(device()).cached, before.cached);
  EXPECT_LT(mallinfo2().uordblks, heap + (device().is_cpu() ? 10000 : 1000000));
}

/// Saves, with the step in every weight.
struct Saver {
  void save(int64_t step) {
    const NoGrad no_grad;
    fill_(model.weight, static_cast<double>(step));
    save_checkpoint(path, model, optimizer, {.step = step});
  }
  int64_t load() {
    const int64_t step = load_checkpoint(path, model, optimizer).step;
    EXPECT_TRUE(all(eq(model.weight, static_cast<double>(step))).item<bool>());
    return step;
  }

  fs::path path = fresh_folder() / "run.safetensors";
  nn::Linear model{256, 256};
  nn::SGD optimizer{model.parameters()};
};

TEST(CheckpointFiles, SurviveAHundredKillsDuringSaving) {
  Saver saver;
  saver.save(0);
  for (int64_t kill_count = 0, last = 0; kill_count < 100; ++kill_count) {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      for (int64_t step = last + 1;; ++step) {
        saver.save(step);
        if (write(ends[1], &step, sizeof(step)) < 0) _exit(1);
      }
    }
    close(ends[1]);
    int64_t confirmed = 0;
    ASSERT_EQ(read(ends[0], &confirmed, sizeof(confirmed)), sizeof(confirmed));
    usleep(37 * kill_count);
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    while (read(ends[0], &confirmed, sizeof(confirmed)) > 0) continue;
    close(ends[0]);
    ASSERT_GE(last = saver.load(), confirmed);
  }
}

TEST(CheckpointFiles, SurviveAFullDisk) {
  Saver saver;
  saver.save(1);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{100000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const testing::AssertionResult refused = refuses([&] { saver.save(2); }, {"cannot write", "run.safetensors"});
  setrlimit(RLIMIT_FSIZE, &usual);
  static_cast<void>(std::signal(SIGXFSZ, handler));
  EXPECT_TRUE(refused);
  EXPECT_EQ(saver.load(), 1);
  EXPECT_EQ(std::distance(fs::directory_iterator(saver.path.parent_path()), {}), 1);
}

}  // namespace
}  // namespace lacuna::test
