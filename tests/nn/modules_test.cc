// Buffers, partial loading, optimizers of one's own, and the layers that are composed of other ops.

#include <cmath>

#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;
using testing::Key;

LACUNA_DEVICE_SUITE(ModuleState);

struct Net : nn::Sequential {
  Net() {
    emplace_back<nn::Linear>(3, 4);
    emplace_back<nn::BatchNorm>(4);
    push_back(relu);
    emplace_back<nn::SparseLinear>(nn::Linear(4, 2), 0.5);
  }

  const Tensor seen = add_buffer("log.seen", zeros({2}, DType::boolean));
};

void lion(const nn::ParameterUpdate& update) {
  const Tensor& momentum = update.moments.at("momentum");
  update.parameter -=
      update.learning_rate * (sign(0.9 * momentum + 0.1 * update.grad) + update.weight_decay * update.parameter);
  copy_(momentum, 0.99 * momentum + 0.01 * update.grad);
}

void train(const Net& net, nn::Optimizer& optimizer, Device device) {
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    backward(mse_loss(net(randn({5, 3}, device)), randn({5, 2}, device)));
    optimizer.step();
  }
}

TEST_P(ModuleState, ARunGoesOnWithItsBuffersItsPatternAndAnOptimizerOfItsOwn) {
  set_deterministic(true);
  const auto path = fresh_folder() / "run.safetensors";
  Net first, second;
  ASSERT_FALSE(equal(first.buffers().at("3.columns"), second.buffers().at("3.columns")));
  first.to(device());
  second.to(device());
  nn::CustomOptimizer one(first.parameters(), lion, {.learning_rate = 0.1, .moments = {"momentum"}}),
      other(second.parameters(), lion, {.moments = {"momentum"}});
  train(first, one, device());
  train(second, other, device());
  fill_(first.seen, 1);
  save_checkpoint(path, first, one);
  train(first, one, device());
  nn::SGD plain(second.parameters(), {.momentum = 0.9});
  EXPECT_REFUSED(load_checkpoint(path, second, plain), "another kind");
  load_checkpoint(path, second, other);
  train(second, other, device());
  for (const auto& [name, x] : first.state_dict()) EXPECT_TRUE(equal(x, second.state_dict().at(name))) << name;
  EXPECT_EQ(second.buffers().at("1.num_batches_tracked").item<int>(), 6);
  EXPECT_EQ(other.state().at("0.0.bias.steps").item<int>(), 6);
  set_deterministic(false);

  first.to(DType::bf16);
  EXPECT_EQ(first.buffers().at("1.running_var").dtype(), DType::f32);
  EXPECT_EQ(first.seen.dtype(), DType::boolean);
  EXPECT_EQ(first.seen.device(), device());
}

TEST_P(ModuleState, ACustomRuleIsGivenTheRateTheStepAndAGradientThatWasSet) {
  const Tensor w = learnable({4, 8}, {2}, DType::bf16), gradient = constant({1, -2}, {2}, DType::bf16);
  const auto rule = [](const nn::ParameterUpdate& u) {
    u.parameter -= u.learning_rate * u.step * u.grad + u.weight_decay;
  };
  nn::CustomOptimizer optimizer({nn::ParameterGroup{{{"w", w}}, 0.25, 2}}, rule, {.learning_rate = 0.5});
  CapturedStep step(device(), [&] {
    w.set_grad(gradient);
    optimizer.step();
    return Tensor(w);
  });
  for (int i = 0; i < 3; ++i) step();
  optimizer.set_learning_rate(0.125);
  step();
  EXPECT_CLOSE(w, {4 - 7 - 1, 8 + 14 - 1}, 0);
  w.set_grad(gradient);
  backward(sum(w));
  EXPECT_CLOSE(cat({w.grad(), gradient}), {2, -1, 1, -2}, 0);
  EXPECT_REFUSED(w.set_grad(constant({1, 2})), "bf16", "f32");
  EXPECT_REFUSED(gradient.set_grad(gradient), "learnable");
  EXPECT_REFUSED(nn::CustomOptimizer(TensorMap{{"w", w}}, rule, {.moments = {"steps"}}), "steps");
}

TEST(Modules, LoadAndSaveInPart) {
  Net net, later;
  const auto [missing, unexpected] = net.load({{"0.bias", ones({4})}, {"extra", ones({1})}}, {.strict = false});
  EXPECT_CLOSE(net.parameters().at("0.bias"), {1, 1, 1, 1});
  EXPECT_EQ(missing.size(), net.state_dict().size() - 1);
  EXPECT_THAT(unexpected, ElementsAre("extra"));
  EXPECT_REFUSED(net.load({{"0.bias", ones({5})}}, {.strict = false}), "0.bias has shape [4]");
  EXPECT_REFUSED(net.load({{"log.seen", ones({2})}}, {.strict = false}), "log.seen", "f32");

  for (const Net* each : {&net, &later}) {
    for (const auto& [name, parameter] : each->parameters()) parameter.requires_grad(name == "0.bias");
  }
  EXPECT_THAT(net.learnable_parameters(), ElementsAre(Key("0.bias")));
  const auto path = fresh_folder() / "part.safetensors";
  save_checkpoint(path, net, nn::SGD(net.learnable_parameters()), {}, {.learnable_only = true});
  EXPECT_FALSE(load_safetensors(path).contains("model.0.weight"));
  EXPECT_REFUSED(load_checkpoint(path, later), "no value for 0.weight");
  load_checkpoint(path, later, {.learnable_only = true});
  EXPECT_CLOSE(later.parameters().at("0.bias"), {1, 1, 1, 1});
}

TEST(Modules, DottedNamesMustNotCollide) {
  struct Named : nn::Module {
    explicit Named(const std::string& name) {
      add_module("a.b", layer);
      add_buffer(name, ones({}, DType::u8));
    }
    nn::RMSNorm layer{2};
  };
  EXPECT_THAT(
      printed(Named("a.c")),
      testing::EndsWith("Named, buffer a.c [] u8 on cpu\na.b: nn::RMSNorm, weight [2] f32 on cpu\n2 parameters"));
  EXPECT_REFUSED(Named("a.b.weight").state_dict(), "two", "a.b.weight");
  EXPECT_REFUSED(Named("a..c"), "empty part");
}

TEST(Modules, InitialisersHaveTheirSpreadOrAreSkipped) {
  const nn::Conv2d layer(20, 60, 3);
  const auto expect = [](const Tensor& x, double centre, double variance, bool is_uniform) {
    EXPECT_NEAR(mean(x).item<double>(), centre, std::sqrt(variance) / 20);
    EXPECT_NEAR(var(x).item<double>(), variance, variance / 20);
    EXPECT_EQ(amax(x).item<double>() < centre + 1.001 * std::sqrt(3 * variance), is_uniform);
  };
  expect(nn::init::uniform_(layer.weight, 1, 7), 4, 3, true);
  expect(nn::init::normal_(layer.weight, 1, 2), 1, 4, false);
  expect(nn::init::xavier_uniform_(layer.weight), 0, 2.0 / 720, true);
  expect(nn::init::xavier_normal_(layer.weight, 3), 0, 18.0 / 720, false);
  expect(nn::init::kaiming_uniform_(layer.weight), 0, 2.0 / 180, true);
  expect(nn::init::kaiming_normal_(layer.weight), 0, 2.0 / 180, false);
  EXPECT_EQ(sum(nn::init::constant_(layer.bias, 2)).item<int>(), 120);
  EXPECT_REFUSED(nn::init::kaiming_normal_(layer.bias), "[60]");

  const std::uint64_t draws = default_generator().draws();
  {
    const nn::SkipInit skip;
    EXPECT_TRUE(all(isnan(nn::Embedding(3, 3).weight) & isnan(nn::Linear(3, 3).weight)).item<bool>());
  }
  EXPECT_EQ(default_generator().draws(), draws);
  EXPECT_TRUE(all(isfinite(nn::Linear(3, 3).weight)).item<bool>());
}

TEST_P(ModuleState, BatchNormCountsEachBatchOnce) {
  nn::BatchNorm norm(1, {.eps = 0, .momentum = 0.5});
  norm.to(device());
  const Tensor x = learnable({1, 2, 6}, {3, 1});
  backward(sum(pow(checkpoint([&](const Tensors& in) { return norm(in[0]); }, {x}), 3)));
  EXPECT_CLOSE(cat({norm.running_mean, norm.running_var}), {1.5, 4});
  EXPECT_REFUSED(norm(x[{0, 1}]), "more than one value");
  norm.eval();
  EXPECT_CLOSE(norm(x), {-0.25, 0.25, 2.25});
}

TEST_P(ModuleState, RunningStatisticsKeepFloat32Beside16Bits) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    nn::BatchNorm norm(1, {.momentum = 0.001});
    norm.to(device());
    fill_(norm.running_mean, 256);
    fill_(norm.running_var, 90000);
    norm.to(DType::f64);
    EXPECT_EQ(norm.running_var.dtype(), DType::f64);
    norm.to(dtype);
    EXPECT_EQ(norm.weight.dtype(), dtype);
    norm.eval();
    EXPECT_CLOSE(norm(constant({856}, {1, 1}, dtype)), {2});
    // Each batch moves the mean by less than 16 bits can show.
    norm.train();
    for (int batch = 0; batch < 50; ++batch) norm(constant({0, 600}, {2, 1}, dtype));
    const double kept = std::pow(0.999, 50);
    EXPECT_CLOSE(norm.running_mean, {300 - 44 * kept}, 1e-5);
    EXPECT_CLOSE(norm.running_var, {180000 - 90000 * kept}, 1e-5);
  }
}

struct Holder : nn::Module {
  const Tensor mask = add_buffer("mask", zeros({3})), weight = add_parameter("weight", zeros({3}));
};

TEST_P(ModuleState, NoFiniteValueBecomesInfinite) {
  struct Case {
    DType from, to;
    double large;
  };
  for (const Case each : {Case{DType::f32, DType::f16, 1e5}, Case{DType::bf16, DType::f16, -65536},
                          Case{DType::f32, DType::bf16, 3.4e38}, Case{DType::f64, DType::f32, -1e39}}) {
    const Tensor fits = constant({-kInf, 2, kNaN}, {3}, each.from),
                 large = constant({-kInf, each.large, kNaN}, {3}, each.from);
    Holder wide, narrow;
    wide.to(each.from), wide.to(device());
    narrow.to(each.to), narrow.to(device());
    for (const char* name : {"mask", "weight"}) {
      TensorMap values{{"mask", fits}, {"weight", fits}};
      values[name] = large;
      EXPECT_REFUSED(narrow.load(values), name, "too large", printed(each.to));
      EXPECT_CLOSE(cat({narrow.mask, narrow.weight}), std::vector(6, 0.0), 0);
      wide.load(values);
      EXPECT_REFUSED(wide.to(each.to), name, "too large");
      EXPECT_TRUE(wide.mask.dtype() == each.from && wide.weight.dtype() == each.from);
    }
    wide.load({{"mask", fits}, {"weight", fits}});
    wide.weight.set_grad(full_like(wide.weight, each.large));
    EXPECT_REFUSED(wide.to(each.to), "the gradient of weight");
    wide.zero_grad();
    wide.to(each.to);
    narrow.load({{"mask", fits}, {"weight", fits}});
    EXPECT_CLOSE(cat({wide.mask, narrow.mask}), {-kInf, 2, kNaN, -kInf, 2, kNaN}, 0);
    EXPECT_EQ(wide.mask.dtype(), each.to);
  }
}

TEST_P(ModuleState, ABadPatternIsRefusedWhenLoaded) {
  nn::Sequential net;
  const auto& layer = net.emplace_back<nn::SparseLinear>(nn::Linear(eye(8)), 0.125);
  net.to(device());
  nn::SGD optimizer(net.parameters(), {.learning_rate = 0.5});
  const auto path = fresh_folder() / "run.safetensors";
  save_checkpoint(path, net, optimizer);
  optimizer.set_learning_rate(0.25);
  TensorMap file = load_safetensors(path);
  fill_(file.at("model.0.columns")[3], 99);
  fill_(file.at("model.0.values"), 5);
  save_safetensors(path, file, load_safetensors_metadata(path));
  EXPECT_REFUSED(load_checkpoint(path, net, optimizer), "run.safetensors", "99", "module 0");
  EXPECT_REFUSED(net.load({{"0.columns", file.at("model.0.columns")}}, {.strict = false}), "columns", "99");
  EXPECT_REFUSED(net.load({{"0.row_offsets", zeros({9}, DType::i64)}}, {.strict = false}), "row_offsets");
  EXPECT_EQ(optimizer.learning_rate(), 0.25);
  EXPECT_CLOSE(to_dense(layer.weight()), eye(8));
}

TEST(Modules, AChildThatDiesFirstIsAnError) {
  struct Looped : nn::Module {
    Looped() {
      for (const char* name : {"first", "second"}) {
        nn::Linear layer(2, 2);
        add_module(name, layer);
      }
    }
  };
  Looped model;
  EXPECT_REFUSED(model.parameters(), "second", "destroyed", "ModuleList");
  EXPECT_REFUSED(model.eval(), "ModuleList");
  EXPECT_TRUE(model.is_training());
  EXPECT_REFUSED(model.to(DType::f64), "ModuleList");
  EXPECT_REFUSED(model.load({}), "ModuleList");
  EXPECT_REFUSED(printed(model), "ModuleList");
  EXPECT_REFUSED(nn::ModuleList<Looped>().emplace_back(), "ModuleList");
}

TEST(Modules, PruningKeepsTheLargestWeights) {
  const nn::Linear dense(tensor({{1.0F, -5.0F, 2.0F}, {4.0F, 0.5F, -3.0F}}), tensor({10.0F, 20.0F}));
  const nn::SparseLinear pruned(dense, 0.5);
  EXPECT_CLOSE(to_dense(pruned.weight()), {0, -5, 0, 4, 0, -3});
  EXPECT_CLOSE(pruned(tensor({{{1.0F, 2.0F, 3.0F}}, {{1.0F, 0.0F, 0.0F}}})), {0, 15, 10, 24});
  EXPECT_EQ(pruned(ones({3}, DType::bf16)).dtype(), DType::bf16);
  fill_(pruned.columns, 3);
  EXPECT_REFUSED(pruned(ones({3})), "SparseLinear", "3");
}

TEST(Modules, RotaryNeedsAPositionForEachToken) {
  EXPECT_REFUSED(nn::Rotary(arange(1), 4)(ones({3, 4})), "3 tokens");
  EXPECT_REFUSED(nn::Rotary(arange(2), 4)(ones({3, 4})), "[2]", "[3]");
  EXPECT_REFUSED(nn::Rotary(arange(2), 3), "even");
}

TEST(Modules, AGatedMLPMultipliesItsBranches) {
  nn::GatedMLP mlp(1, 1);
  mlp.load({{"gate_proj.weight", tensor({{2.0}})},
            {"up_proj.weight", tensor({{3.0}})},
            {"down_proj.weight", tensor({{5.0}})}});
  EXPECT_CLOSE(mlp(ones({1})), std::vector{30 / (1 + std::exp(-2))});
}

TEST_P(ModuleState, TrianglesAndOuterProductsFollowTheirFormulas) {
  const Tensor x = randn({1, 3, 3, 4}, device()),
               mask = tensor({{{true, true, false}, {true, false, false}, {true, true, true}}}, device());
  const Array valid(mask);
  // The sum over k of the product of channel c of i's side and channel d of j's.
  const auto products = [&](const Array& sides, bool k_is_first, const Index& at, int64_t c, int64_t d) {
    return total(Array({3}, [&](const Index& k) {
                   const auto side = [&](int64_t end, int64_t channel) {
                     const int64_t row = k_is_first ? k[0] : end, column = k_is_first ? end : k[0];
                     return valid({0, row, column}) * sides({0, row, column, channel});
                   };
                   return side(at[1], c) * side(at[2], 3 + d);
                 }).values);
  };
  for (const auto edges : {nn::TriangleEdges::outgoing, nn::TriangleEdges::incoming}) {
    nn::TriangleMultiplication layer(4, 3, edges);
    layer.to(device());
    for (const auto& [name, parameter] : layer.parameters()) nn::init::normal_(parameter);
    const Tensor normed = layer.norm(where(unsqueeze(mask, -1), x, 0));
    const Array sides(layer.proj(normed) * sigmoid(layer.proj_gate(normed)));
    const Array sums({1, 3, 3, 3}, [&](const Index& i) {
      return products(sides, edges == nn::TriangleEdges::incoming, i, i[3], i[3]);
    });
    EXPECT_CLOSE(layer(x, mask),
                 sigmoid(layer.gate(normed)) * layer.out_proj(layer.out_norm(constant(sums.values, sums.shape))));
  }
  nn::OuterProductMean layer(4, 5, 3);
  layer.to(device());
  const Array sides(layer.proj(layer.norm(x))), present(ones({1, 3, 3, 6}));
  const Array means({1, 3, 3, 9}, [&](const Index& i) {
    return products(sides, true, i, i[3] / 3, i[3] % 3) / products(present, true, i, 0, 0);
  });
  EXPECT_CLOSE(layer(x, mask), layer.out_proj(constant(means.values, means.shape)));
  EXPECT_CLOSE(layer(x), layer(x, ones_like(mask)));
}

/// Turns 4 of 5 channels, at positions from 100,000 on.
OpCase rotary(const std::string& name, bool interleaved) {
  return {name,
          {{{2, 3, 5}}},
          [=](const Tensors& x) {
            return nn::Rotary(arange(100000, 100003, 1, {DType::i64, x[0].device()}), 4,
                              {.base = 49, .interleaved = interleaved})(x[0]);
          },
          [=](const Arrays& x) {
            return Array(x[0].shape, [&](const Index& i) {
              const int64_t partner = i[2] ^ (interleaved ? 1 : 2), pair = interleaved ? i[2] / 2 : i[2] % 2;
              const double angle = static_cast<double>(100000 + i[1]) / (pair == 0 ? 1 : 7);
              if (i[2] == 4) return x[0](i);
              return x[0](i) * std::cos(angle) +
                     (partner > i[2] ? -1 : 1) * x[0](with(i, 2, partner)) * std::sin(angle);
            });
          }};
}

std::vector<OpCase> cases() {
  return {rotary("rotary", false),
          rotary("rotary_interleaved", true),
          {"batch_norm",
           {{{4, 2, 5}}},
           [](const Tensors& x) {
             nn::BatchNorm norm(2);
             norm.to(x[0].device());
             if (x[0].dtype() == DType::f64) norm.to(DType::f64);
             return norm(x[0]);
           },
           [](const Arrays& x) {
             return Array(x[0].shape, [&](const Index& i) {
               const auto moment = [&](int power) {
                 return total(Array({4, 5}, [&](const Index& at) {
                                return std::pow(x[0]({at[0], i[1], at[1]}), power) / 20;
                              }).values);
               };
               return (x[0](i) - moment(1)) / std::sqrt(moment(2) - moment(1) * moment(1) + 1e-5);
             });
           }}};
}

const bool kRegistered = register_cases("Layers", cases);

}  // namespace
}  // namespace lacuna::test
