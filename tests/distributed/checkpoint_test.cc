#include <unistd.h>

#include "tests/distributed/ranks.h"

namespace lacuna::test {
namespace {

using distributed::DataParallel;

struct Model : nn::Module {
  explicit Model(Device device) {
    add_module("layer", layer);
    add_module("norm", norm);
    add_buffer("memory", memory);
    add_buffer("table", table);
    to(device);
  }

  Tensor loss() const { return sum(sin(norm(layer(randn({4, 2}, memory.options()))))); }

  nn::Linear layer{2, 3};
  nn::BatchNorm norm{3};
  const Tensor memory = zeros({2}), table = arange(1000);
};

class RankCheckpoints : public OnDevice {
 protected:
  void TearDown() override {
    world().barrier();
    if (rank == 0) std::filesystem::remove(path);
  }

  const int rank = world().rank(), last = world().size() - 1;
  const std::filesystem::path path =
      printed(testing::TempDir(), "/lacuna_ranks_", broadcast(tensor(getpid()), world()).item<int>(), ".safetensors");
};
INSTANTIATE_TEST_SUITE_P(, RankCheckpoints, testing::Values("cpu", "cuda"),
                         [](const auto& each) { return each.param; });

void train(const Model& model, DataParallel& parallel, nn::Optimizer& optimizer) {
  optimizer.zero_grad();
  parallel.backward(model.loss());
  optimizer.step();
}

TEST_P(RankCheckpoints, GiveEachRankItsOwnState) {
  const std::string own = printed("of \"", rank, "\". "), words = printed(rank, '\0', "x");
  TrainingState saved{.step = 3,
                      .data_position = (int64_t{1} << 60) + rank,
                      .generators = {{"data", Generator(UINT64_MAX - rank, rank)}, {own, Generator(4)}},
                      .patterns = {{"mask", rank == 1 ? Pattern::from_dense(eye(9)) : patterns::window(9, rank + 1)},
                                   {own, patterns::causal(3)}},
                      .tensors = {{"shared", arange(1000)},
                                  {"seen", transpose(full({2, rank}, rank, {DType::bf16, device()}), 0, 1)},
                                  {own, tensor(true)}},
                      .metadata = {{"file", words}, {own, ""}}};
  if (rank % 3 == 0) saved.schedule = nn::WarmupSchedule{0.5, rank};
  if (rank % 3 == 1) saved.schedule = nn::CosineSchedule{0.25, 1, INT64_MAX, 0.125};
  {
    Model model(device());
    const DataParallel parallel(model, world());
    save_checkpoint(path, world(), model, nn::AdamW(model.parameters()), saved);
  }
  Model model(device());
  nn::AdamW optimizer(model.parameters());
  const TrainingState state = load_checkpoint(path, world(), model, optimizer);
  EXPECT_EQ(state.data_position, saved.data_position);
  EXPECT_EQ(state.metadata, saved.metadata);
  EXPECT_EQ(state.generators.size(), 2);
  EXPECT_EQ(state.generators.at("data").seed(), UINT64_MAX - rank);
  EXPECT_EQ(state.generators.at("data").draws(), rank);
  EXPECT_EQ(state.patterns.size(), 2);
  for (const auto& [name, pattern] : saved.patterns) EXPECT_TRUE(equal(state.patterns.at(name), pattern)) << name;
  EXPECT_EQ(state.tensors.size(), 3);
  for (const auto& [name, x] : saved.tensors) EXPECT_TRUE(equal(to(state.tensors.at(name), x.device()), x)) << name;
  EXPECT_EQ(state.schedule.index(), saved.schedule.index());
  if (const auto* warmup = std::get_if<nn::WarmupSchedule>(&state.schedule)) {
    EXPECT_EQ(std::tuple(warmup->peak, warmup->warmup_steps), std::tuple(0.5, rank));
  } else if (const auto* cosine = std::get_if<nn::CosineSchedule>(&state.schedule)) {
    EXPECT_EQ(std::tuple(cosine->peak, cosine->warmup_steps, cosine->total_steps, cosine->floor),
              std::tuple(0.25, 1, INT64_MAX, 0.125));
  }
  // What the ranks share is stored once.
  for (const auto& [name, x] : load_checkpoint(path).tensors) EXPECT_EQ(x.numel() == 1000, name == "shared") << name;
}

TEST_P(RankCheckpoints, GiveEachRankItsBuffersAndDrawsBeforeOrAfterDataParallel) {
  Model whole(device());
  {
    DataParallel parallel(whole, world());
    nn::AdamW optimizer(whole.parameters());
    train(whole, parallel, optimizer);
    fill_(whole.memory, rank);
    for (int i = 0; i < rank; ++i) rand({1});
    save_checkpoint(path, world(), whole, optimizer);
    train(whole, parallel, optimizer);
  }
  for (const bool loads_first : {false, true}) {
    Model model(device());
    nn::AdamW optimizer(model.parameters());
    if (loads_first) load_checkpoint(path, world(), model, optimizer);
    DataParallel parallel(model, world());
    if (!loads_first) load_checkpoint(path, world(), model, optimizer);
    train(model, parallel, optimizer);
    for (const auto& [name, x] : whole.state_dict()) EXPECT_TRUE(equal(model.state_dict().at(name), x)) << name;
  }
}

TEST_P(RankCheckpoints, ForgetTheRanksOnceALoneProgramHasGoneOn) {
  Model model(device());
  nn::AdamW optimizer(model.parameters());
  save_checkpoint(path, world(), model, optimizer, {.data_position = 10 + rank});
  if (rank == 0) {
    TrainingState state = load_checkpoint(path, model, optimizer);
    state.data_position = 50;
    save_checkpoint(path, model, optimizer, state);
  }
  world().barrier();
  EXPECT_EQ(load_checkpoint(path, world(), model, optimizer).data_position, 50);
}

TEST_P(RankCheckpoints, AreNotReplacedByCopiesThatDiffer) {
  if (last == 0) GTEST_SKIP() << "one rank";
  Model model(device());
  DataParallel parallel(model, world());
  nn::AdamW optimizer(model.parameters());
  save_checkpoint(path, world(), model, optimizer, {.step = 1});
  const auto expect_refused = [&](const nn::Optimizer& used, const std::string& complaint) {
    EXPECT_REFUSED(save_checkpoint(path, world(), model, used, {.step = 2}), complaint);
    EXPECT_EQ(load_checkpoint(path, world(), model, optimizer).step, 1);
  };

  backward(model.loss());
  optimizer.step();
  train(model, parallel, optimizer);
  expect_refused(optimizer, "rank 1 differs from rank 0 in the parameter");

  if (rank == last) optimizer.set_learning_rate(0.5);
  expect_refused(optimizer, printed("rank ", last, " differs from rank 0 in the optimizer's learning_rate"));

  nn::AdamW other(model.parameters(), {.beta2 = rank == last ? 0.9 : 0.999});
  train(model, parallel, other);
  expect_refused(other, printed("rank ", last, " differs"));

  if (rank == last) fill_(model.memory, kNaN);
  expect_refused(optimizer, "memory holds NaN");
  if (rank == last) fill_(model.norm.running_var, kInf);
  expect_refused(optimizer, "running_var holds NaN or an infinity");

  manual_seed(3);
  EXPECT_REFUSED(parallel.backward(model.loss()), "several ranks have the seed 3", "manual_seed");
  expect_refused(optimizer, "several ranks have the seed 3");

  manual_seed(100 + rank);
  train(model, parallel, optimizer);
  save_checkpoint(path, world(), model, optimizer, {.step = 2});
  EXPECT_EQ(load_checkpoint(path).step, 2);
}

TEST_P(RankCheckpoints, FromDifferentRunsAreRefused) {
  if (last == 0) GTEST_SKIP() << "one rank";
  manual_seed(rank);
  Model model(device());
  nn::AdamW optimizer(model.parameters());
  const std::filesystem::path own = printed(path.string(), rank);
  save_checkpoint(own, model, optimizer);
  EXPECT_REFUSED(load_checkpoint(own, world(), model, optimizer), "different files");
  std::filesystem::remove(own);
}

TEST(StoredRankCheckpoints, OfTwoRanksOpenWholeOnAnyNumber) {
  nn::Linear model(2, 1);
  DataParallel parallel(model, world());
  nn::AdamW optimizer(model.parameters());
  const TrainingState state =
      load_checkpoint("tests/distributed/data/two_ranks_version1.safetensors", world(), model, optimizer);
  EXPECT_EQ(model.weight.to_vector<float>(), std::vector({0.214824855F, 0.589254975F}));
  EXPECT_EQ(model.bias.item<float>(), -0.281109184F);
  EXPECT_EQ(optimizer.state().at("0.weight.steps").item<int>(), 1);
  EXPECT_EQ(std::tuple(state.step, state.data_position), std::tuple(1, 7));
  EXPECT_EQ(state.generators.size(), 1);
  EXPECT_EQ(state.generators.at("data").draws(), 4);
  EXPECT_EQ(state.tensors.at("best").item<double>(), 0.5);
  EXPECT_EQ(state.metadata, Metadata({{"preset", "small"}}));
  if (world().rank() < 2) {
    EXPECT_EQ(default_generator().seed(), world().rank() == 0 ? 5 : 13877614986023876344U);
    EXPECT_EQ(default_generator().draws(), 3 + world().rank());
  }
  parallel.backward(sum(model(rand({3, 2}))));
  optimizer.step();
  EXPECT_NEAR(model.bias.item<float>(), -0.281109184 - 1e-3, 1e-5);
}

}  // namespace
}  // namespace lacuna::test
