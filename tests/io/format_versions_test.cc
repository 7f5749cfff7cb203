// The files in tests/data/versionN were written by a release with that version of the format, and must never change.
// Each check runs on one of each version, and on the same thing saved now.

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

namespace fs = std::filesystem;

Pattern banded() { return patterns::stack({patterns::causal(40), patterns::dilated(40, 30, 2)}); }
Pattern scattered() { return Pattern::from_coo(tensor({0, 2, 2}), tensor({4, 0, 3}), {3, 5}); }
CsrTensor csr() { return {scattered(), to(reshape(arange(6), {2, 3}), DType::bf16)}; }
BlockSparseTensor blocks() { return to_blocks(CsrTensor(scattered(), tensor({1.0, 2.0, 3.0})), 2); }

class FormatVersions : public testing::Test {
 protected:
  void SetUp() override {
    if (!fs::exists("tests/data/version1")) GTEST_SKIP() << "run from the repository's root";
  }

  static std::vector<fs::path> kept_and_fresh(const std::string& name,
                                              const std::function<void(const fs::path&)>& save) {
    const fs::path fresh = fresh_folder() / (name + ".safetensors");
    save(fresh);
    return {"tests/data/version1" / fresh.filename(), "tests/data/version2" / fresh.filename(), fresh};
  }
};

TEST_F(FormatVersions, Patterns) {
  for (const fs::path& path : kept_and_fresh("pattern", [](auto& to) { save_pattern(to, banded()); }))
    EXPECT_TRUE(equal(load_pattern(path), banded()));
}

TEST_F(FormatVersions, CsrTensors) {
  for (const fs::path& path : kept_and_fresh("csr", [](auto& to) { save_csr(to, csr()); }))
    EXPECT_TRUE(equal(load_csr(path), csr()));
}

TEST_F(FormatVersions, BlockSparseTensors) {
  for (const fs::path& path : kept_and_fresh("blocks", [](auto& to) { save_block_sparse(to, blocks()); }))
    EXPECT_TRUE(equal(load_block_sparse(path), blocks()));
}

TEST_F(FormatVersions, Checkpoints) {
  const auto save = [](const fs::path& to) {
    const nn::Linear model(tensor({1.0F, 2.0F}, {1, 2}));
    nn::AdamW optimizer(model.parameters(), {.learning_rate = 0.5, .weight_decay = 0});
    backward(model(tensor({10.0F, -20.0F})));
    optimizer.step();
    default_generator() = Generator(UINT64_MAX, 3);
    save_checkpoint(to, model, optimizer,
                    {7,
                     123,
                     nn::CosineSchedule{0.5, 2, 9, 0.25},
                     {{"data", Generator(5, 6)}},
                     {{"a.b", scattered()}},
                     {{"best", tensor(1.5)}},
                     {{"note", "é"}}});
  };
  for (const fs::path& path : kept_and_fresh("checkpoint", save)) {
    nn::Linear model(2, 1, {.bias = false});
    nn::AdamW optimizer(model.parameters(), {.weight_decay = 0});
    const TrainingState state = load_checkpoint(path, model, optimizer);
    EXPECT_CLOSE(model.weight, {0.5, 2.5});
    EXPECT_EQ(optimizer.learning_rate(), 0.5);
    EXPECT_CLOSE(optimizer.state().at("0.weight.steps"), {1});
    EXPECT_CLOSE(optimizer.state().at("0.weight.first_moment"), {1, -2});
    EXPECT_CLOSE(optimizer.state().at("0.weight.second_moment"), {0.1, 0.4});
    EXPECT_EQ(std::pair(default_generator().seed(), default_generator().draws()),
              std::pair(UINT64_MAX, std::uint64_t{3}));
    EXPECT_EQ(std::pair(state.step, state.data_position), std::pair(int64_t{7}, int64_t{123}));
    EXPECT_EQ(std::get<nn::CosineSchedule>(state.schedule)(4), (nn::CosineSchedule{0.5, 2, 9, 0.25}(4)));
    EXPECT_EQ(state.generators.at("data").draws(), 6);
    EXPECT_TRUE(equal(state.patterns.at("a.b"), scattered()));
    EXPECT_CLOSE(state.tensors.at("best"), {1.5});
    EXPECT_EQ(state.metadata, (Metadata{{"note", "é"}}));
  }
}

/// A small run, whose gradients do not depend on its weights.
struct Training {
  Training(const std::string& kind, DType dtype) {
    model.to(dtype);
    const TensorMap parameters = model.parameters();
    const auto rule = [](const nn::ParameterUpdate& update) {
      const Tensor& total = update.moments.at("total");
      total += update.grad;
      update.parameter -= update.learning_rate * total / update.step;
    };
    if (kind == "adamw") {
      optimizer = std::make_unique<nn::AdamW>(parameters, nn::AdamWOptions{.learning_rate = 0.25, .beta2 = 0.99});
    } else if (kind == "sgd") {
      optimizer = std::make_unique<nn::SGD>(parameters, nn::SGDOptions{.learning_rate = 0.125, .momentum = 0.9});
    } else {
      optimizer = std::make_unique<nn::CustomOptimizer>(
          parameters, rule, nn::CustomOptimizerOptions{.learning_rate = 0.25, .moments = {"total"}});
    }
  }

  void steps(int first, int last) const {
    for (int step = first; step < last; ++step) {
      const Tensor x = to(tensor({1.0, 8.0, 3.0, -4.0}, {2, 2}) * (step + 1), model.weight.dtype());
      optimizer->zero_grad();
      backward(model(x), {.seed = to(tensor({1.0, 2.0 - step, 0.5, -3.0}, {2, 2}), x.dtype())});
      optimizer->step();
    }
  }

  nn::BatchNorm model{2};
  std::unique_ptr<nn::Optimizer> optimizer;
};

void expect_loaded_whole(const fs::path& path, const Training& run) {
  const TensorMap model = run.model.state_dict(), optimizer = run.optimizer->state();
  for (const auto& [name, stored] : load_safetensors(path)) {
    const std::string own = name.substr(name.find('.') + 1);
    if (!name.starts_with("model.") && !name.starts_with("optimizer.")) continue;
    const Tensor loaded = (name.starts_with("model.") ? model : optimizer).at(own);
    EXPECT_EQ(loaded.to_vector<double>(), stored.to_vector<double>()) << name;
  }
}

TEST_F(FormatVersions, RunsLoadWholeAndTrainOn) {
  for (const std::string kind : {"adamw", "sgd", "custom"}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Training whole(kind, dtype);
      whole.steps(0, 3);
      const auto paths = kept_and_fresh(printed(kind, "_", dtype), [&](const fs::path& to) {
        save_checkpoint(to, whole.model, *whole.optimizer, {.step = 3});
      });
      whole.steps(3, 6);
      for (const fs::path& path : paths) {
        SCOPED_TRACE(path);
        Training resumed(kind, dtype);
        EXPECT_EQ(load_checkpoint(path, resumed.model, *resumed.optimizer).step, 3);
        expect_loaded_whole(path, resumed);
        resumed.steps(3, 6);
        for (const auto& [name, x] : whole.model.state_dict())
          EXPECT_CLOSE(resumed.model.state_dict().at(name), x.to_vector<double>(), dtype == DType::f32 ? 1e-5 : 0.02);
      }
    }
  }
}

TEST(PatternFiles, KeepTheirShapeAndStaySmall) {
  const fs::path path = fresh_folder() / "pattern.safetensors";
  for (const Pattern& pattern :
       {patterns::full(0, 3), ~patterns::full(3, 3), patterns::random(9, 7, 0.3), patterns::causal(100000)}) {
    save_pattern(path, pattern);
    EXPECT_TRUE(equal(load_pattern(path), pattern)) << pattern;
    EXPECT_LT(fs::file_size(path), 2100000);
  }
  TensorMap tensors = load_safetensors(path);
  tensors.at("pattern.runs") += 1;
  save_safetensors(path, tensors, load_safetensors_metadata(path));
  EXPECT_REFUSED(load_pattern(path), "pattern.safetensors", "outside shape");
}

}  // namespace
}  // namespace lacuna::test
