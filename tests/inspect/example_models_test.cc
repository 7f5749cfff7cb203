// The checks must raise no false alarm on any example's model. LACUNA_SEEDS sets the number of seeds.

#include <lacuna/inspect/matchers.h>

#include <cstdlib>

#include "examples/char_lm/gpt.h"
#include "examples/finetune_gpt2/model.h"
#include "examples/graph_attention/models.h"
#include "examples/llama/model.h"
#include "examples/long_context/model.h"
#include "examples/long_context/tasks.h"
#include "examples/pretrain/baseline.h"
#include "examples/protein_contacts/model.h"
#include "examples/stereo_matching/matcher.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

constexpr int64_t kVocabulary = 50, kLength = 8;

void on_each_seed(const std::function<void()>& body) {
  const char* wanted = std::getenv("LACUNA_SEEDS");
  const int count = wanted == nullptr ? 2 : std::stoi(wanted);
  for (int seed = 0; seed < count; ++seed) {
    SCOPED_TRACE(printed("seed ", seed));
    manual_seed(seed);
    body();
  }
}

template <class Model>
void expect_a_sound_language_model(const Model& model, const TrainingCheckOptions& options = {}) {
  EXPECT_THAT(examples::batch_loss(model, randint(0, kVocabulary, {500}), 4),
              TrainsExactly(model.parameters(), options));
  EXPECT_THAT([&](const Tensor& ids) { return model(ids); }, IsCausal(randint(0, kVocabulary, {2, kLength})));
}

TEST(ExampleModels, CharLm) {
  on_each_seed([] {
    for (const DType dtype : {DType::f32, DType::bf16})
      expect_a_sound_language_model(char_lm::Gpt(kVocabulary, {4, 2, 32, kLength, 4, 0.2}, dtype));
  });
}

TEST(ExampleModels, Gpt2) {
  on_each_seed([] {
    const gpt2::Config config{kVocabulary, 64, 2, 2, 16, 64, 1e-5, 0.1, 0.1, false};
    expect_a_sound_language_model(gpt2::Model(config, patterns::causal(kLength)));
  });
}

TEST(ExampleModels, LlamaWithAndWithoutLora) {
  on_each_seed([] {
    const Tensor frequencies = tensor({1.0, 0.1, 0.01, 0.001});
    llama::Model model({kVocabulary, 64, 2, 2, 1, 8, 16, 48, 1e-5, 0, true, frequencies, {}},
                       patterns::causal(kLength));
    expect_a_sound_language_model(model);
    const TensorMap pretrained = model.parameters();
    model.adapt(4);
    expect_a_sound_language_model(model, {.frozen = pretrained});
  });
}

TEST(ExampleModels, Pretrain) {
  on_each_seed([] {
    const auto expect_sound = [](const auto& model) {
      const auto logits = [&](const Tensor& ids) { return model.head(model(ids, zeros_like(ids))); };
      const Tensor tokens = randint(0, kVocabulary, {4, kLength});
      EXPECT_THAT(cross_entropy(logits(tokens), roll(tokens, 1, 1)), TrainsExactly(model.parameters()));
      EXPECT_THAT(logits, IsCausal(tokens));
    };
    const pretrain::Sizes sizes{kVocabulary, 4, 32, 2, kLength, 4};
    expect_sound(pretrain::Model(sizes));
    expect_sound(pretrain::Gpt2(sizes));
  });
}

TEST(ExampleModels, LongContext) {
  on_each_seed([] {
    for (const char* method : {"dense", "window", "moba", "nsa", "dsa"}) {
      SCOPED_TRACE(method);
      const long_context::Model model(int64_t{3} * long_context::kKinds, {method, 1, 2, 2, 16, 8, 2});
      const auto [tokens, answers] = long_context::recall_batch(2, 64, default_generator(), Device::cpu());
      Tensor of_indexer = zeros({});
      const Tensor loss = cross_entropy(model(tokens, answers.size(1), {}, &of_indexer), answers);
      EXPECT_THAT(loss + of_indexer, TrainsExactly(model.parameters()));
      EXPECT_THAT([&](const Tensor& ids) { return model(ids, 12); }, IsCausal(slice(tokens, 1, 0, 12)));
    }
  });
}

TEST(ExampleModels, GraphAttention) {
  on_each_seed([] {
    const Pattern edges = patterns::with_self_loops(patterns::symmetrize(patterns::random(60, 60, 0.04)));
    const CsrTensor features = to_csr(to(rand({60, 40}) < 0.1, DType::f32));
    const auto expect_sound = [&](const graph_attention::NodeClassifier& model) {
      EXPECT_THAT(cross_entropy(slice(model(features, edges), 0, 0, 20), randint(0, 4, {20})),
                  TrainsExactly(model.parameters()));
    };
    expect_sound(graph_attention::Gat(40, 4));
    expect_sound(graph_attention::GraphTransformer(40, 4));
  });
}

TEST(ExampleModels, ProteinContacts) {
  on_each_seed([] {
    const Tensor tokens = randint(0, protein_contacts::kLetters, {8, 10});
    const protein_contacts::ResidueModel model(sum(to(one_hot(tokens, protein_contacts::kLetters), DType::f32), 0));
    EXPECT_THAT(cross_entropy(model(tokens), tokens) + 0.01 * model.coupling(), TrainsExactly(model.parameters()));
  });
}

TEST(ExampleModels, StereoMatching) {
  on_each_seed([] {
    for (const auto search : {stereo_matching::Search::quadtree, stereo_matching::Search::dense}) {
      const stereo_matching::Matcher model(search, 2);
      const Tensor left = 255 * rand({1, 3, 16, 32});
      EXPECT_THAT(model.loss(left, roll(left, -3, 3), full({1, 1, 16, 32}, 3)), TrainsExactly(model.parameters()));
    }
  });
}

}  // namespace
}  // namespace lacuna::test
