#include <cmath>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;

LACUNA_DEVICE_SUITE(ModulesOnDevice);
LACUNA_DEVICE_SUITE(Optimizers);

std::vector<std::string> names_of(const nn::Module& module) {
  std::vector<std::string> names;
  for (const auto& [name, parameter] : module.parameters()) names.push_back(name);
  return names;
}

struct Tied : nn::Module {
  Tied() {
    add_module("table", table);
    add_module("head", head);
  }

  nn::Embedding table{2, 1};
  nn::Linear head{table.weight};
};

static_assert(!std::is_copy_constructible_v<nn::Linear>);
static_assert(!std::is_assignable_v<decltype((std::declval<nn::Linear&>().weight)), Tensor>);

TEST(Modules, ParametersHaveDottedNamesAndPyTorchsLayouts) {
  const nn::TransformerBlock block(8, 4, {.bias = false, .kv_heads = 2});
  EXPECT_THAT(names_of(block), ElementsAre("mlp.fc1.weight", "mlp.fc2.weight", "norm1.weight", "norm2.weight",
                                           "self_attn.in_proj_weight", "self_attn.out_proj.weight"));
  EXPECT_EQ(block.mlp.fc1.weight.shape(), Shape(32, 8));
  EXPECT_EQ(block.self_attn.in_proj_weight.shape(), Shape(16, 8));
  EXPECT_EQ(block.parameter_count(), 720);
  nn::ModuleList<nn::RMSNorm> norms;
  norms.emplace_back(2);
  norms.emplace_back(2, nn::RMSNormOptions{.eps = 0});
  EXPECT_THAT(names_of(norms), ElementsAre("0.weight", "1.weight"));
  EXPECT_CLOSE(norms[1](tensor({3.0F, -3.0F})), {1, -1});
}

TEST(Modules, LoadIsStrictAndAllOrNothing) {
  nn::Linear layer(2, 2);
  const Tensor weight = tensor({1, 2, 3, 4}, {2, 2}), before = clone(detach(layer.bias));
  EXPECT_REFUSED(layer.load({{"bias", zeros({2})}}), "no value for weight");
  EXPECT_REFUSED(layer.load({{"bias", zeros({2})}, {"weight", zeros({4})}}), "weight has shape [2, 2]");
  EXPECT_REFUSED(layer.load({{"bias", zeros({2})}, {"weight", zeros({2, 2})}, {"x", before}}), "no parameter x");
  EXPECT_REFUSED(layer.load({{"b", before}, {"w", weight}}), "no value for bias, weight", "no parameter b, w");
  EXPECT_TRUE(equal(layer.bias, before));
  layer.load({{"bias", zeros({2})}, {"weight", to(weight, DType::f16)}});
  EXPECT_CLOSE(layer(tensor({1.0F, 0.0F})), {1, 3});
}

TEST(Modules, EvalTurnsDropoutOff) {
  nn::TransformerBlock block(8, 2, {.dropout = 0.5});
  const Tensor x = randn({5, 8});
  EXPECT_FALSE(equal(block(x, patterns::causal(5)), block(x, patterns::causal(5))));
  block.eval();
  EXPECT_TRUE(equal(block(x, patterns::causal(5)), block(x, patterns::causal(5))));
}

TEST(Modules, RefuseBadSettings) {
  EXPECT_REFUSED(nn::MultiheadAttention(10, 4), "width 10", "4 heads");
  EXPECT_REFUSED(nn::MultiheadAttention(8, 4, {.kv_heads = 3}), "kv_heads");
  EXPECT_REFUSED(nn::Linear(-1, 2), "Linear", "-1");
  EXPECT_REFUSED(nn::Dropout(2), "Dropout");
  EXPECT_REFUSED(nn::Linear(2, 2)(zeros({3})), "Linear", "[3]", "nn_test.cc");
}

TEST_P(ModulesOnDevice, ATiedWeightIsUpdatedAndSavedOnce) {
  Tied model;
  model.load({{"table.weight", tensor({2.0, 3.0}, {2, 1})}});
  nn::SGD optimizer({{"a", model.table.weight}, {"b", model.head.weight}}, {.learning_rate = 0.1});
  model.to(device());
  backward(sum(model.head(model.table(indices({0})))));
  EXPECT_CLOSE(model.table.weight.grad(), {7, 2});
  optimizer.step();

  const std::string path = testing::TempDir() + "/tied.safetensors";
  save_safetensors(path, model.parameters());
  Tied reloaded;
  reloaded.load(load_safetensors(path));
  EXPECT_CLOSE(reloaded.head.weight, {1.3, 2.8});
  EXPECT_TRUE(reloaded.head.weight.is_same(reloaded.table.weight));
}

TEST_P(ModulesOnDevice, AnOptimizerFollowsAssignmentAndConversion) {
  nn::Linear layer(1, 1, {.bias = false});
  nn::SGD optimizer(layer.parameters(), {.learning_rate = 0.1});
  layer.load({{"weight", full({1, 1}, 5)}});
  backward(sum(layer.weight));
  layer.to(DType::f64);
  layer.to(device());
  optimizer.step();
  EXPECT_CLOSE(layer.weight, std::vector{4.9});
}

TEST_P(ModulesOnDevice, AttentionIsItsFormula) {
  nn::MultiheadAttention layer(6, 2);
  layer.to(device());
  const Tensor x = randn({2, 5, 6}, device()), context = randn({2, 7, 6}, device());
  const Tensors weights = split(layer.in_proj_weight, 3);
  Tensors heads;
  for (int head = 0; head < 2; ++head) {
    const Tensor scores = matmul(linear(x, weights[head]), transpose(linear(context, weights[2 + head]), 1, 2));
    heads.push_back(matmul(softmax(scores / std::sqrt(3)), linear(context, weights[4 + head])));
  }
  EXPECT_CLOSE(layer(x, context, patterns::full(5, 7)), layer.out_proj(cat(heads, -1)));
  EXPECT_CLOSE(layer(x, patterns::causal(5)), layer(x, x, patterns::causal(5)));
}

TEST_P(ModulesOnDevice, DecodingWithACacheEqualsOnePass) {
  nn::TransformerBlock block(32, 4, {.kv_heads = 2});
  block.to(device());
  const Pattern pattern = patterns::causal(20) & patterns::window(20, 5);
  for (const DType dtype : {DType::f32, DType::f16}) {
    const Tensor x = randn({2, 20, 32}, {dtype, device()});
    nn::KVCache cache;
    EXPECT_REFUSED(block(x, pattern, &cache), "NoGrad");
    const NoGrad no_grad;
    Tensors pieces;
    for (const int64_t end : {3, 4, 5, 6, 7, 19, 20}) {
      const int64_t begin = cache.size();
      EXPECT_REFUSED(block(slice(x, 1, begin, end), pattern, &cache), "[20, 20]");
      pieces.push_back(block(slice(x, 1, begin, end), slice(slice(pattern, 0, begin, end), 1, 0, end), &cache));
    }
    EXPECT_CLOSE(cat(pieces, 1), block(x, pattern));
  }
}

TEST_P(ModulesOnDevice, ACacheAppendsAndTruncates) {
  const NoGrad no_grad;
  const Tensor x = randn({2, 3, 9, 4}, device());
  nn::KVCache cache;
  for (const int64_t end : {1, 2, 2, 7, 9})
    EXPECT_TRUE(equal(cache.append(slice(x, 2, cache.size(), end)), slice(x, 2, 0, end)));
  EXPECT_REFUSED(cache.append(select(x, 0, 0)), "another shape");
  EXPECT_REFUSED(cache.append(flatten(x)), "[..., tokens, width]");
  EXPECT_REFUSED(cache.truncate(10), "holds 9");
  const Tensor all = cache.append(slice(x, 2, 0, 0));
  cache.truncate(2);
  EXPECT_TRUE(equal(cache.append(slice(all, 2, 1, 6)), cat({slice(x, 2, 0, 2), slice(x, 2, 1, 6)}, 2)));
  EXPECT_EQ(cache.size(), 7);
}

TEST_P(ModulesOnDevice, ABlockLearnsInMixedPrecision) {
  set_memory_checks(false);
  nn::TransformerBlock block(16, 2);
  block.to(device());
  nn::AdamW optimizer(block.parameters(), {.learning_rate = 0.02});
  const Tensor x = randn({4, 12, 16}, {DType::bf16, device()}), previous = pad(x, {0, 0, 1, -1});
  std::vector<double> losses;
  std::vector<int64_t> memory;
  for (int step = 0; step < 60; ++step) {
    const Tensor loss = mse_loss(block(x, patterns::causal(12)), previous);
    optimizer.zero_grad();
    backward(loss);
    optimizer.step();
    losses.push_back(loss.item<double>());
    memory.push_back(memory_stats(device()).allocated);
  }
  EXPECT_LT(losses.back(), losses.front() / 5);
  EXPECT_EQ(memory.back(), memory[1]);
  EXPECT_EQ(block.mlp.fc1.weight.grad().dtype(), DType::f32);
}

/// Three steps on many tensors of every dtype, some strided and one longer than a chunk, against a scalar rule.
void expect_rule(Device device, const std::function<std::unique_ptr<nn::Optimizer>(const TensorMap&)>& make,
                 const std::function<double(const std::vector<double>&)>& rule) {
  TensorMap parameters;
  for (int i = 0; i < 240; ++i) {
    const Tensor values = ones({i < 4 ? 5000 : i % 3, 2}, {kFloats.at(i % 4), device});
    parameters[printed(i)] = (i % 5 == 0 ? transpose(values, 0, 1) : values).requires_grad(true);
  }
  const std::unique_ptr<nn::Optimizer> optimizer = make(parameters);
  const std::vector<double> gradients{0.5, -2, 1};
  for (const double gradient : gradients) {
    optimizer->zero_grad();
    for (const auto& [name, parameter] : parameters) backward(parameter, {.seed = full_like(parameter, gradient)});
    optimizer->step();
  }
  for (const auto& [name, parameter] : parameters)
    EXPECT_CLOSE(parameter, std::vector(parameter.numel(), rule(gradients))) << name;
}

TEST_P(Optimizers, SGDFollowsItsRule) {
  for (const nn::SGDOptions options :
       {nn::SGDOptions{0.1, 0, 0.5}, nn::SGDOptions{0.1, 0.9, 0.5}, nn::SGDOptions{0.1, 0.9, 0, true}}) {
    expect_rule(
        device(), [&](const TensorMap& parameters) { return std::make_unique<nn::SGD>(parameters, options); },
        [&](const std::vector<double>& gradients) {
          double value = 1, velocity = 0;
          for (double g : gradients) {
            g += options.weight_decay * value;
            velocity = options.momentum * velocity + g;
            value -= options.learning_rate * (options.nesterov ? g + options.momentum * velocity : velocity);
          }
          return value;
        });
  }
}

TEST_P(Optimizers, AdamWFollowsItsRule) {
  expect_rule(
      device(),
      [](const TensorMap& parameters) {
        return std::make_unique<nn::AdamW>(parameters, nn::AdamWOptions{0.1, 0.8, 0.9, 0.01, 0.5});
      },
      [](const std::vector<double>& gradients) {
        double value = 1, m = 0, v = 0, t = 0;
        for (const double g : gradients) {
          m = 0.8 * m + 0.2 * g;
          v = 0.9 * v + 0.1 * g * g;
          t += 1;
          value = value * (1 - 0.1 * 0.5) -
                  0.1 * m / (1 - std::pow(0.8, t)) / (std::sqrt(v / (1 - std::pow(0.9, t))) + 0.01);
        }
        return value;
      });
}

void momentum_rule(const nn::ParameterUpdate& update) {
  const Tensor& velocity = update.moments.at("velocity");
  copy_(velocity, 0.5 * velocity + update.grad);
  update.parameter -= update.learning_rate * velocity;
}

/// Each kind, with a learning rate of 0.001.
std::vector<std::function<std::unique_ptr<nn::Optimizer>(const TensorMap&)>> optimizer_makers() {
  return {[](const TensorMap& all) { return std::make_unique<nn::AdamW>(all); },
          [](const TensorMap& all) { return std::make_unique<nn::SGD>(all); },
          [](const TensorMap& all) { return std::make_unique<nn::SGD>(all, nn::SGDOptions{.momentum = 0.5}); },
          [](const TensorMap& all) {
            return std::make_unique<nn::CustomOptimizer>(all, momentum_rule,
                                                         nn::CustomOptimizerOptions{.moments = {"velocity"}});
          }};
}

TEST_P(Optimizers, SmallStepsAddUpIn16Bits) {
  const Tensor weight = learnable({1}, {1}, DType::bf16);
  nn::AdamW optimizer({weight});
  weight.set_grad(ones_like(weight));
  for (int step = 0; step < 100; ++step) optimizer.step();
  EXPECT_NEAR(weight.item<double>(), 0.899, 0.002);
}

void expect_float32_weights_rounded(Device device) {
  for (const auto& make : optimizer_makers()) {
    for (const DType dtype : {DType::bf16, DType::f16}) {
      // Longer than a chunk, and strided.
      const Tensor narrow = transpose(randn({2, 2100}, {dtype, device}), 0, 1), wide = to(narrow, DType::f32);
      const auto optimizer = make({{"narrow", narrow.requires_grad(true)}, {"wide", wide.requires_grad(true)}});
      narrow.set_grad(randn_like(narrow));
      wide.set_grad(to(narrow.grad(), DType::f32));
      for (int step = 0; step < 20; ++step) optimizer->step();
      // The two kernels may differ in float32's last digit, and so now and then round to different sides.
      EXPECT_LT(sum(ne(narrow, to(wide, dtype))).item<int>(), 20);
    }
  }
}

TEST_P(Optimizers, A16BitWeightIsTheFloat32OneRounded) {
  expect_float32_weights_rounded(device());
  on_older_instruction_sets([&] { expect_float32_weights_rounded(device()); });
}

TEST_P(Optimizers, AMasterCopyFollowsWhatIsWrittenToItsWeight) {
  for (const auto& make : optimizer_makers()) {
    nn::RMSNorm layer(2);
    layer.to(DType::bf16), layer.to(device());
    const auto optimizer = make(layer.parameters());
    CapturedStep step(device(), [&] {
      optimizer->zero_grad();
      backward(sum(layer.weight));
      optimizer->step();
      return detach(layer.weight);
    });
    for (int i = 0; i < 3; ++i) step();
    layer.load({{"weight", tensor({5.0, 1.0})}});
    EXPECT_EQ(step()[0].item<double>(), 5);
    // The second element is given the value that it has, which must not cost it its small steps.
    for (int i = 2; i < 42; ++i) {
      copy_(detach(layer.weight), cat({full({1}, -i, layer.weight.options()), detach(layer.weight)[{1, 2}]}));
      EXPECT_EQ(step()[0].item<double>(), -i);
    }
    EXPECT_LT(layer.weight[1].item<double>(), 0.97);
  }
}

TEST_P(Optimizers, AMasterCopyDoesNotOutliveAConversion) {
  for (const auto& make : optimizer_makers()) {
    nn::RMSNorm layer(1);
    layer.to(device());
    const auto optimizer = make(layer.parameters());
    backward(sum(layer.weight));
    for (const DType dtype : {DType::bf16, DType::f32, DType::f16, DType::f64, DType::bf16}) {
      layer.to(dtype);
      const auto before = layer.weight.item<double>();
      for (int step = 0; step < 20; ++step) optimizer->step();
      EXPECT_NEAR(layer.weight.item<double>(), before - 0.03, 0.015) << dtype;
    }
  }
}

TEST_P(Optimizers, AMomentThatIsTooLargeForANewDtypeIsRefused) {
  nn::RMSNorm wide(1), narrow(1);
  wide.to(DType::f64), wide.to(device());
  nn::AdamW optimizer(wide.parameters()), other(narrow.parameters());
  backward(sum(wide.weight) * 1e30);
  optimizer.step();
  EXPECT_REFUSED(other.load(optimizer.state()), "second_moment", "too large");
  wide.to(DType::f32);
  EXPECT_REFUSED(optimizer.step(), "moment", "too large");
}

/// Copies, made without waiting for a GPU.
TensorMap snapshot(const nn::Module& model, const nn::Optimizer& optimizer) {
  TensorMap all = optimizer.state();
  for (const auto& [name, x] : model.parameters()) all[name] = x;
  for (auto& [name, x] : all) x = clone(detach(x));
  return all;
}

TEST_P(Optimizers, NothingChangesAfterABadIndex) {
  for (const auto& make : optimizer_makers()) {
    // More parameters than one kernel takes, in two dtypes.
    nn::ModuleList<nn::Embedding> tables;
    for (int i = 0; i < 60; ++i) tables.emplace_back(3, i == 1 ? 2000 : 2);
    tables[0].to(DType::bf16), tables.to(device());
    const auto optimizer = make(tables.parameters());
    const Tensor tokens = indices({0, 2}), factor = constant({1});
    const auto train = [&] {
      optimizer->zero_grad();
      for (const nn::Embedding& table : tables) backward(sum(to(table(tokens), DType::f32) * factor));
      nn::clip_grad_norm_(tables.parameters(), 1);
      optimizer->step();
      return Tensor();
    };
    CapturedStep captured(device(), train);
    for (int i = 0; i < 3; ++i) captured();
    for (const bool is_replayed : {false, true}) {
      for (const double bad_factor : {1.0, kNaN}) {
        const TensorMap before = snapshot(tables, *optimizer);
        fill_(factor, bad_factor), fill_(tokens[1], 3);
        const auto bad_step_then_good = [&] {
          is_replayed ? captured() : train();
          fill_(tokens[1], 2);
          is_replayed ? captured() : train();
          synchronize(device());
        };
        EXPECT_REFUSED(bad_step_then_good(), "index 3");
        for (const auto& [name, x] : snapshot(tables, *optimizer)) EXPECT_TRUE(equal(x, before.at(name))) << name;

        fill_(factor, 1), fill_(tokens[1], 2);
        is_replayed ? captured() : train();
        EXPECT_FALSE(equal(tables[59].weight, before.at("59.weight")));
        EXPECT_TRUE(equal(optimizer->state().at("0.0.weight.steps"), before.at("0.0.weight.steps") + 1));
      }
    }
  }
}

TEST_P(Optimizers, ARuleThatIsThrownTheBadIndexIsUndone) {
  const Tensor table = learnable({1, 2}, {2, 1});
  const auto rule = [](const nn::ParameterUpdate& update) {
    update.parameter -= 1;
    update.parameter /= amax(update.grad).item<double>();
  };
  nn::CustomOptimizer optimizer(TensorMap{{"table", table}}, rule);
  const Tensor tokens = indices({0, 2});
  EXPECT_REFUSED((backward(sum(embedding(tokens, table))), optimizer.step()), "index 2");
  EXPECT_CLOSE(table, {1, 2}, 0);
}

TEST_P(Optimizers, ACustomMomentMayHaveAnyShape) {
  const auto rule = [](const nn::ParameterUpdate& update) {
    update.moments.at("rows") += sum(update.grad, 1, {.keepdim = true});
    update.moments.at("count") += 1;
    update.parameter -= update.moments.at("rows") * update.moments.at("count");
  };
  nn::CustomOptimizerOptions options{.moments = {"rows", "count", "none"}};
  options.moment_shape = [](const std::string& name, const Shape& of) {
    return name == "rows" ? Shape{of[0], 1} : name == "count" ? Shape() : Shape{0};
  };
  const Tensor w = learnable({0, 0, 0, 0}, {2, 2});
  nn::CustomOptimizer first({w}, rule, options), later({w}, rule, options);
  w.set_grad(constant({1, 2, 3, 4}, {2, 2}));
  first.step();
  later.load(first.state());
  later.step();
  EXPECT_CLOSE(w, {-15, -15, -35, -35});
  EXPECT_REFUSED(nn::CustomOptimizer({w}, rule, {.moments = options.moments}).load(first.state()), "must have shape");
  options.moment_shape = [](const std::string& /*name*/, const Shape& /*of*/) { return Shape{-1}; };
  EXPECT_REFUSED(nn::CustomOptimizer({w}, rule, options), "rows cannot have shape [-1]");
}

TEST_P(Optimizers, GroupsHaveTheirOwnSettingsAndAnUnusedParameterRests) {
  const Tensor a = learnable({1}), b = learnable({1}), unused = learnable({1});
  nn::SGD optimizer({nn::ParameterGroup{{{"a", a}, {"unused", unused}}}, nn::ParameterGroup{{{"b", b}}, 0, 0.5}},
                    {.weight_decay = 1});
  backward(a + b);
  for (const double rate : {0.0, 0.1}) {
    optimizer.set_learning_rate(rate);
    optimizer.step();
  }
  EXPECT_CLOSE(cat({a, b, unused}), {0.8, 0.95, 1});
}

TEST_P(Optimizers, AStepBeforeBackwardIsCaught) {
  const Tensor w = learnable({1}), loss = w * w;
  nn::SGD optimizer({{"w", w}});
  backward(loss, {.retain_graph = true});
  optimizer.step();
  EXPECT_REFUSED(backward(loss), "changed in place");
}

TEST_P(Optimizers, ClippingScalesTheJointNorm) {
  const Tensor a = learnable({0}), b = zeros({10000}, {DType::f16, device()}).requires_grad(true);
  const TensorMap parameters{{"a", a}, {"b", b}, {"again", b}, {"unused", learnable({0})}};
  backward(a, {.seed = constant({30000})});
  backward(b, {.seed = full_like(b, 400)});
  EXPECT_EQ(nn::clip_grad_norm_(parameters, 1e6).item<double>(), 50000);
  EXPECT_EQ(nn::clip_grad_norm_(parameters, 500).item<double>(), 50000);
  EXPECT_CLOSE(a.grad(), std::vector{300.0});
  EXPECT_CLOSE(b.grad(), full_like(b, 4));
  EXPECT_EQ(nn::clip_grad_norm_({}, 1).item<double>(), 0);
}

TEST(OptimizerSettings, AreChecked) {
  const TensorMap parameters{{"w", ones({1}).requires_grad(true)}};
  EXPECT_REFUSED(nn::SGD(parameters, {.learning_rate = -1}), "learning rate");
  EXPECT_REFUSED(nn::SGD(parameters, {.nesterov = true}), "momentum");
  EXPECT_REFUSED(nn::AdamW(parameters, {.beta2 = 1}), "betas");
  EXPECT_REFUSED(nn::AdamW(TensorMap()), "no parameters");
  EXPECT_REFUSED(nn::AdamW({{"h", parameters.at("w") * 2}}), "h is the result of an op");
  EXPECT_REFUSED(nn::AdamW({nn::ParameterGroup{parameters}, nn::ParameterGroup{parameters}}), "two groups");
}

TEST(Schedules, RiseThenFall) {
  const nn::CosineSchedule cosine{.peak = 1, .warmup_steps = 4, .total_steps = 14, .floor = 0.2};
  EXPECT_CLOSE(tensor({cosine(0), cosine(3), cosine(4), cosine(9), cosine(14), cosine(99)}),
               {0.25, 1, 1, 0.6, 0.2, 0.2});
  const nn::WarmupSchedule warmup{.peak = 2, .warmup_steps = 2};
  EXPECT_CLOSE(tensor({warmup(0), warmup(99)}), {1, 2});
  EXPECT_REFUSED(nn::CosineSchedule()(0), "total_steps");
}

}  // namespace
}  // namespace lacuna::test
