#include <unistd.h>

#include <set>

#include "tests/distributed/ranks.h"

namespace lacuna::test {
namespace {

using distributed::DataParallel;
using distributed::Range;
using distributed::SplitPattern;

LACUNA_DEVICE_SUITE(Training);

constexpr int64_t kWidth = 8, kTokens = 11, kClasses = 5;

struct Model : nn::Module {
  Model(std::uint64_t seed, TensorOptions options) {
    add_module("embedding", embedding);
    add_module("blocks", blocks);
    add_module("head", head);
    add_module("spare", spare);
    add_buffer("count", count);
    for (int layer = 0; layer < 2; ++layer) blocks.emplace_back(kWidth, 2);
    Generator generator(seed);
    const NoGrad no_grad;
    for (const auto& [name, x] : parameters()) copy_(x, 0.5 * randn(x.shape(), generator));
    fill_(count, static_cast<double>(seed));
    to(options.dtype);
    to(options.device);
  }

  Tensor operator()(const Tensor& tokens, const Pattern& pattern) const {
    Tensor x = embedding(tokens);
    for (const nn::TransformerBlock& block : blocks) x = block(x, pattern);
    return head(x);
  }

  Tensor operator()(const Tensor& tokens, const SplitPattern& split) const {
    Tensor x = embedding(tokens);
    for (const nn::TransformerBlock& block : blocks) {
      const Tensor normed = block.norm1(x);
      x = x + block.self_attn(normed, split.fetch(normed), split.local());
      x = x + block.mlp(block.norm2(x));
    }
    return head(x);
  }

  nn::Embedding embedding{kClasses, kWidth};
  nn::ModuleList<nn::TransformerBlock> blocks;
  nn::Linear head{embedding.weight}, spare{kClasses, kClasses};
  const Tensor count = zeros({}, DType::i64);
};

/// A global batch. Each token's loss has a random weight, which makes the upstream gradients random.
struct Batch {
  Batch(int64_t size, TensorOptions options, Generator& generator)
      : tokens(randint(0, kClasses, {size, kTokens}, generator, {DType::i64, options.device})),
        targets(randint(0, kClasses, {size, kTokens}, generator, {DType::i64, options.device})),
        weights(rand({size, kTokens}, generator, options) / (size * kTokens)) {}

  Tensor loss(const Model& model) const { return loss_on(model(tokens, pattern), 0, {0, tokens.size(0)}); }
  /// The ranks' mean of these is the loss above.
  Tensor loss_split_by_batch(const Model& model) const {
    const Range own = world().share(tokens.size(0));
    return loss_on(model(part(tokens, 0, own), pattern), 0, own) * world().size();
  }
  Tensor loss_split_by_sequence(const Model& model, const SplitPattern& split) const {
    return loss_on(model(part(tokens, 1, split.rows()), split), 1, split.rows()) * world().size();
  }
  Tensor loss_on(const Tensor& scores, int dim, Range own) const {
    return sum(cross_entropy(scores, part(targets, dim, own), {.reduction = Reduction::none}) *
               part(weights, dim, own));
  }

  Tensor tokens, targets, weights;
  Pattern pattern = patterns::causal(kTokens) & (patterns::window(kTokens, 2) | patterns::global(kTokens, {0}));
};

void expect_same_gradients(const Model& model, const Model& alone) {
  const TensorMap expected = alone.parameters();
  for (const auto& [name, parameter] : model.parameters()) {
    SCOPED_TRACE(name);
    const Tensor gradient = expected.at(name).grad();
    EXPECT_EQ(parameter.grad().defined(), gradient.defined());
    if (gradient.defined()) {
      EXPECT_CLOSE(parameter.grad(), gradient);
    }
  }
}

void expect_same_on_all_ranks(const Model& model) {
  for (const auto& [name, x] : model.state_dict())
    EXPECT_EQ(x.to_vector<double>(), broadcast(x, world()).to_vector<double>()) << name;
}

TEST_P(Training, SendsASparseGradientAsItsRows) {
  nn::Embedding words(5000, 8, {.sparse = true}), alone(5000, 8, {.sparse = true});
  words.to(device()), alone.to(device());
  DataParallel parallel(words, world());
  alone.load(words.state_dict());
  nn::AdamW optimizer(words.parameters()), lone_optimizer(alone.parameters());
  for (int64_t step = 0; step < 4; ++step) {
    // In step 1 the first rank looks nothing up, and in step 3 its gradient is dense.
    const auto loss = [step](const nn::Embedding& table, int64_t rank) {
      if (step == 1 && rank == 0) return sum(learnable({1}));
      const Tensor index = rank == 1 ? indices({7}) : indices({7, rank + step, 4999});
      return sum(sin(embedding(index, table.weight, {.sparse = step < 3 || rank > 0})));
    };
    optimizer.zero_grad(), lone_optimizer.zero_grad();
    const int64_t before = memory_stats(device()).requested;
    for (int walk = 0; walk < 2; ++walk) parallel.backward(loss(words, world().rank()));
    if (step == 1 || step == 2) {
      EXPECT_LT(memory_stats(device()).requested - before, words.weight.numel());
    }
    for (int rank = 0; rank < world().size(); ++rank) backward(loss(alone, rank) * 2 / world().size());
    if (!alone.weight.grad().defined()) continue;
    optimizer.step(), lone_optimizer.step();
    EXPECT_CLOSE(words.weight, alone.weight);
    EXPECT_CLOSE(words.weight.grad(), alone.weight.grad());
    EXPECT_TRUE(equal(words.weight, broadcast(detach(words.weight), world())));
  }
}

TEST_P(Training, GivesTheLossAndGradientsOfOneProcessSplitEitherWay) {
  const TensorOptions options(DType::f64, device());
  for (const bool by_sequence : {false, true}) {
    for (const int64_t bucket_bytes : {1, 2000, 1 << 20}) {
      Model alone(7, options), model(7 + world().rank(), options);
      DataParallel parallel(model, world(), {.bucket_bytes = bucket_bytes});
      nn::SGD lone_optimizer(alone.parameters(), {.learning_rate = 0.1}),
          optimizer(model.parameters(), {.learning_rate = 0.1});
      Generator data(3);
      for (const int64_t size : {12, 5, 1}) {
        const Batch batch(size, options, data);
        std::vector<int64_t> on_the_last(world().size());
        on_the_last.back() = kTokens;
        const SplitPattern split =
            size == 1 ? SplitPattern(batch.pattern, world(), on_the_last) : SplitPattern(batch.pattern, world());
        const Tensor expected = batch.loss(alone);
        const Tensor loss = by_sequence ? batch.loss_split_by_sequence(model, split) : batch.loss_split_by_batch(model);
        backward(expected);
        parallel.backward(loss);
        EXPECT_CLOSE(all_reduce(loss, world(), distributed::ReduceOp::mean), expected);
        expect_same_gradients(model, alone);
        for (nn::SGD* each : {&lone_optimizer, &optimizer}) {
          each->step();
          each->zero_grad();
        }
      }
      expect_same_on_all_ranks(model);
    }
  }
}

TEST_P(Training, AccumulatesWithAndWithoutSending) {
  const TensorOptions options(DType::f64, device());
  Model alone(7, options), model(7, options);
  DataParallel parallel(model, world(), {.bucket_bytes = 2000});
  Generator data(3);
  for (const bool sends : {false, true, false, false, true}) {
    const Batch batch(5, options, data);
    backward(batch.loss(alone));
    const int64_t before = world().bytes_received();
    sends ? parallel.backward(batch.loss_split_by_batch(model)) : backward(batch.loss_split_by_batch(model));
    EXPECT_EQ(world().bytes_received() > before, sends && world().size() > 1);
    if (sends) expect_same_gradients(model, alone);
  }
}

TEST_P(Training, AParameterMayBeUsedByOneRankAlone) {
  const TensorOptions options(DType::f64, device());
  Generator data(3);
  const Batch batch(4, options, data);
  const Tensor x = randn({3, kClasses}, data, options);
  const SplitPattern split(batch.pattern, world());
  for (const bool by_sequence : {false, true}) {
    Model alone(7, options), model(7, options);
    DataParallel parallel(model, world(), {.bucket_bytes = 1, .overlap = !by_sequence});
    for (const int user : {0, world().size() - 1}) {
      backward(batch.loss(alone) + sum(sin(alone.spare(x))));
      const Tensor loss = by_sequence ? batch.loss_split_by_sequence(model, split) : batch.loss_split_by_batch(model);
      parallel.backward(world().rank() == user ? loss + sum(sin(model.spare(x))) * world().size() : loss);
      expect_same_gradients(model, alone);
    }
  }
}

TEST_P(Training, FollowsHooksFreezingAndConversion) {
  Model alone(7, DType::f64), model(7, DType::f64);
  DataParallel parallel(model, world(), {.bucket_bytes = 2000});
  Generator data(3);
  const auto expect_same_after = [&](const std::function<void(Model&)>& change) {
    for (Model* each : {&alone, &model}) {
      each->zero_grad();
      change(*each);
    }
    const Batch batch(5, model.embedding.weight.options(), data);
    backward(batch.loss(alone));
    parallel.backward(batch.loss_split_by_batch(model));
    expect_same_gradients(model, alone);
  };
  expect_same_after([](Model& each) { each.embedding.weight.requires_grad(false); });
  expect_same_after([](Model& each) { each.embedding.weight.requires_grad(true); });
  expect_same_after([](Model& each) { register_hook(each.embedding.weight, [](const Tensor& g) { return 3 * g; }); });
  expect_same_after([](Model& each) { each.to(device()); });
  expect_same_after([](Model& each) { each.to(DType::f32); });
}

TEST_P(Training, AveragesSixteenBitGradientsInFloat32) {
  nn::Linear layer(1, 1, {.bias = false});
  layer.to(DType::f16);
  layer.to(device());
  DataParallel parallel(layer, world());
  parallel.backward(layer(full({1}, 60000, layer.weight.options())));
  EXPECT_EQ(layer.weight.grad().item<double>(), 60000);
}

TEST(DataParallelWalks, SendBucketsBeforeTheyEnd) {
  if (world().size() == 1) GTEST_SKIP() << "one rank";
  Model model(7, DType::f64);
  DataParallel parallel(model, world(), {.bucket_bytes = 2000});
  const Tensor x = model.embedding(arange(kClasses)), middle = model.blocks[0](x, patterns::causal(kClasses));
  const int64_t before = world().bytes_received();
  int64_t halfway = 0;
  register_hook(middle, [&](const Tensor&) { halfway = world().bytes_received() - before; });
  parallel.backward(sum(model.blocks[1](middle, patterns::causal(kClasses))));
  EXPECT_GT(halfway, (world().bytes_received() - before) / 4);
  EXPECT_LT(halfway, (world().bytes_received() - before) * 3 / 4);
}

TEST(DataParallelWalks, GoOnAfterAnError) {
  Model alone(7, DType::f64), model(7, DType::f64);
  DataParallel parallel(model, world(), {.bucket_bytes = 1});
  Generator data(3);
  const Batch batch(5, DType::f64, data);
  HookHandle hook = register_hook(model.blocks[0].norm1.weight, [](const Tensor&) { throw Error("halfway"); });
  EXPECT_REFUSED(parallel.backward(batch.loss_split_by_batch(model)), "halfway");
  hook.remove();
  backward(batch.loss(alone));
  parallel.backward(batch.loss_split_by_batch(model));
  expect_same_gradients(model, alone);

  EXPECT_REFUSED(DataParallel(model, world(), {.bucket_bytes = 0}), "bucket_bytes");
  if (world().size() == 1) return;
  nn::Linear layer(2, world().rank() == 0 ? 3 : 4, {.bias = false});
  EXPECT_REFUSED(DataParallel(layer, world()), "weight [3, 2]", "weight [4, 2]");
  model.spare.weight.requires_grad(world().rank() == 0);
  EXPECT_REFUSED(parallel.backward(batch.loss_split_by_batch(model)), "the ranks disagree", "learnable parameters");
}

void expect_different_dropout() {
  const Tensor masks = all_gather(dropout(ones({1, 64}), 0.5), world());
  std::set<std::vector<float>> different;
  for (int rank = 0; rank < world().size(); ++rank) different.insert(masks[rank].to_vector<float>());
  EXPECT_EQ(different.size(), world().size());
}

TEST(DistributedCheckpoints, ResumeBitForBitWithEachRanksOwnDropout) {
  const int job = broadcast(tensor(getpid()), world()).item<int>();
  const std::filesystem::path path = printed(testing::TempDir(), "/lacuna_ranks_", job, ".safetensors");
  const auto run = [&](const std::function<void(Model&, nn::Optimizer&, const std::function<void()>&)>& script) {
    Model model(7, DType::f32);
    DataParallel parallel(model, world(), {.bucket_bytes = 2000});
    nn::AdamW optimizer(model.parameters());
    script(model, optimizer, [&] {
      for (int i = 0; i < world().rank(); ++i) rand({1});  // Ranks need not draw equally often.
      optimizer.zero_grad();
      parallel.backward(sum(dropout(model(arange(kClasses), patterns::causal(kClasses)), 0.5)));
      optimizer.step();
    });
    expect_same_on_all_ranks(model);
    return model.embedding.weight.to_vector<float>();
  };
  const auto whole = run([&](Model& model, nn::Optimizer& optimizer, const auto& step) {
    expect_different_dropout();
    step();
    save_checkpoint(path, world(), model, optimizer, {.step = 1});
    step();
  });
  const auto resumed = run([&](Model& model, nn::Optimizer& optimizer, const auto& step) {
    const TrainingState state = load_checkpoint(path, world(), model, optimizer);
    EXPECT_EQ(state.step, 1);
    EXPECT_TRUE(state.generators.empty());
    step();
  });
  EXPECT_EQ(resumed, whole);

  run([&](Model& model, nn::Optimizer& optimizer, const auto& /*step*/) {
    if (world().rank() == 0) save_checkpoint(path, model, optimizer);
    world().barrier();
    load_checkpoint(path, world(), model, optimizer);
    expect_different_dropout();
    EXPECT_REFUSED(save_checkpoint(path / "below", world(), model, optimizer), "rank 0 failed", "cannot write");
    const int last = world().size() - 1;
    EXPECT_REFUSED(load_checkpoint(world().rank() == last ? path / "absent" : path, world(), model, optimizer),
                   printed("rank ", last, " failed"));
  });
  if (world().rank() == 0) std::filesystem::remove(path);
}

TEST_P(Training, IsCapturedWithNcclAndRefusedWithout) {
  if (device().is_cpu()) {
    EXPECT_FALSE(world().uses_nccl(device()));
    return;
  }
  const bool uses_nccl = world().uses_nccl(device());
  EXPECT_EQ(uses_nccl, world().size() == 1);  // These tests put every rank on the first GPU.
  const TensorOptions options(DType::f64, device());
  Model alone(7, options), model(7, options);
  DataParallel parallel(model, world(), {.bucket_bytes = 2000});
  Generator data(3);
  const Batch batch(4, options, data);
  const SplitPattern split(batch.pattern, world());
  CapturedStep step(device(), [&] {
    model.zero_grad();
    const Tensor loss = batch.loss_split_by_sequence(model, split);
    parallel.backward(loss);
    const Tensor mean = unsqueeze(all_reduce(loss, world(), distributed::ReduceOp::mean), 0);
    const Tensors copies = all_to_all(Tensors(world().size(), broadcast(mean, world())), world());
    return reduce_scatter(all_gather(copies[0], world()), world()) / world().size();
  });
  for (int call = 0; call < (uses_nccl ? 9 : 1); ++call) {
    copy_(batch.tokens, Batch(4, options, data).tokens);
    alone.zero_grad();
    const Tensor expected = batch.loss(alone);
    backward(expected);
    EXPECT_CLOSE(step(), unsqueeze(expected, 0));
    expect_same_gradients(model, alone);
  }
  if (!uses_nccl) {
    EXPECT_REFUSED(step(), "only NCCL can be part of a CapturedStep");
  }
}

}  // namespace
}  // namespace lacuna::test
