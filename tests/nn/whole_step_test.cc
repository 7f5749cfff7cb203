// What a whole step does differently from its ops one by one: epilogues, sums inside rules, and a graph's branches.

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(WholeStep);

using Function = std::function<Tensor(const Tensors&)>;

Tensors learnable_copies(const Tensors& inputs, DType dtype, Device device) {
  Tensors copies;
  for (const Tensor& x : inputs) copies.push_back(clone(to(detach(x), {dtype, device})).requires_grad(true));
  return copies;
}

/// Several roundings lie between the inputs and each result, so it goes by the norm of the error.
void expect_near(const Tensor& found, const Tensor& expected, DType dtype, const std::string& what) {
  const Tensor exact = to(detach(expected), {DType::f64, found.device()}),
               error = to(detach(found), DType::f64) - exact;
  const double allowed = dtype == DType::bf16 ? 2e-2 : dtype == DType::f16 ? 3e-3 : 2e-5;
  EXPECT_LT(sqrt(sum(error * error) / sum(exact * exact)).item<double>(), allowed) << what;
}

/// Beside the definition in float64: the result, and the gradients that a random seed gives.
void expect_definition(const Function& f, const Tensors& inputs, const Function& definition) {
  const DType dtype = inputs[0].dtype();
  const Tensors wide = learnable_copies(inputs, DType::f64, inputs[0].device());
  const Tensor out = f(inputs), exact = definition(wide), seed = randn_like(out);
  expect_near(out, exact, dtype, "the result");
  const Tensors expected = grad(exact, wide, {.seed = to(seed, DType::f64)});
  for (const bool retains : {true, false}) {
    const Tensors found = grad(out, inputs, {.seed = seed, .retain_graph = retains});
    for (std::size_t i = 0; i < inputs.size(); ++i) expect_near(found[i], expected[i], dtype, printed("input ", i));
  }
}

Tensors with_parameters(const Tensor& x, const nn::Module& module) {
  Tensors all{x};
  for (const auto& [name, parameter] : module.parameters()) all.push_back(parameter);
  return all;
}

Tensor leaf(const Shape& shape, DType dtype, Device device) {
  return randn(shape, {dtype, device}).requires_grad(true);
}

TEST_P(WholeStep, ALargeMlpIsItsDefinitionAtRaggedSizes) {
  const int64_t tokens = device().is_cuda() ? 33001 : 9;
  for (Tensor (*activation)(const TensorArg&) : {gelu, gelu_tanh, silu}) {
    for (const auto& [is_gated, dtype, width, hidden] : {std::tuple{false, DType::bf16, 200, 520},
                                                         {true, DType::bf16, 264, 328},
                                                         {false, DType::f16, 8, 64},
                                                         {true, DType::f16, 72, 72},
                                                         {true, DType::bf16, 20, 70}}) {
      SCOPED_TRACE(printed(dtype, " ", width, " x ", hidden));
      nn::MLP mlp(width, hidden, width, {.activation = activation, .gated = is_gated});
      mlp.to(device());
      const auto definition = [&, gated = is_gated](const Tensors& in) {
        const Tensor first = linear(in[0], in[1], in[2]);
        const Tensors halves = split(first, first.size(-1) / 2, -1);
        return linear(gated ? activation(halves[0]) * halves[1] : activation(first), in[3], in[4]);
      };
      expect_definition(
          [&](const Tensors& in) { return mlp(in[0]); },
          {leaf({tokens, width}, dtype, device()), mlp.fc1.weight, mlp.fc1.bias, mlp.fc2.weight, mlp.fc2.bias},
          definition);
    }
  }
}

TEST_P(WholeStep, ANormAddsTheGradientThatPassesItAtAnyWidth) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const auto& [rows, width] : {std::pair{3001, 8}, {1700, 40}, {700, 264}, {3, 777}, {270, 6152}}) {
      for (const bool is_centred : {false, true}) {
        SCOPED_TRACE(printed(dtype, " ", width));
        const auto f = [&](const Tensors& in) {
          return in[0] + (is_centred ? layer_norm : rms_norm)(in[0], {.weight = in[1], .bias = in[2]});
        };
        const auto definition = [&](const Tensors& in) {
          const Tensor x = is_centred ? in[0] - mean(in[0], -1, {.keepdim = true}) : in[0];
          return in[0] + x / sqrt(mean(x * x, -1, {.keepdim = true}) + NormOptions().eps) * in[1] + in[2];
        };
        const DType of_parameters = is_centred ? dtype : DType::f32;
        expect_definition(f,
                          {leaf({device().is_cuda() ? rows : 3, width}, dtype, device()),
                           leaf({width}, of_parameters, device()), leaf({width}, of_parameters, device())},
                          definition);
      }
    }
  }
}

TEST_P(WholeStep, ProjectionsOfOneInputAddUpTheirGradients) {
  for (const int count : {3, 600}) {
    const Tensor x = leaf({2, 3, 8}, DType::bf16, device()), weight = leaf({8, 8}, DType::f32, device());
    const auto f = [&](const Tensors& in) {
      Tensors parts;
      for (int i = 0; i < count; ++i) parts.push_back(linear(in[0], in[1]));
      return sum(stack(parts), 0);
    };
    expect_definition(f, {x, weight}, [&](const Tensors& in) { return count * matmul(in[0], transpose(in[1], 0, 1)); });
  }
}

TEST_P(WholeStep, AFewRowsTakeAnyWeight) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const auto& [rows, in, out] : {std::tuple{1, 8, 3}, {1, 2056, 37}, {3, 576, 130}, {4, 20, 9}}) {
      const Tensors inputs{leaf({rows, in}, dtype, device()), leaf({out, in + 8}, dtype, device()),
                           leaf({out}, dtype, device())};
      expect_definition(
          [](const Tensors& x) { return linear(x[0], slice(x[1], 1, 8, x[1].size(1)), x[2]); }, inputs,
          [](const Tensors& x) { return sum(unsqueeze(x[0], 1) * slice(x[1], 1, 8, x[1].size(1)), -1) + x[2]; });
    }
  }
}

TEST_P(WholeStep, ABlockIn16BitsIsTheBlockInFloat64) {
  const int64_t many = device().is_cuda() ? 75 : 2;
  for (const auto& [dtype, head_width, has_norms, turns, batch] : {std::tuple{DType::bf16, 64, true, true, many},
                                                                   {DType::f16, 16, true, false, 2},
                                                                   {DType::f16, 256, true, true, 3},
                                                                   {DType::bf16, 32, false, true, 1}}) {
    SCOPED_TRACE(head_width);
    const nn::TransformerBlockOptions options{
        .kv_heads = 3, .qk_norm = has_norms ? nn::QKNorm::each_head : nn::QKNorm::none, .head_width = head_width};
    nn::TransformerBlock block(24, 6, options), wide(24, 6, options);
    for (const auto& [name, parameter] : block.parameters()) {
      const NoGrad no_grad;
      if (parameter.dim() == 1) parameter += 0.3 * randn_like(parameter);
    }
    wide.load(block.parameters());
    block.to(device()), wide.to(device()), wide.to(DType::f64);
    const Pattern causal = patterns::causal(31);
    const nn::Rotary rotary(randint(0, 99, batch == 3 ? Shape(3, 1, 31) : Shape(31), {DType::i64, device()}),
                            head_width);
    const Tensor x = leaf({batch, 31, 24}, dtype, device()), seed = randn_like(x);
    // The second derivatives are those of the input's gradient along the seed.
    const auto results = [&, is_turned = turns](const nn::TransformerBlock& each, const Tensor& input) {
      const Tensor out = is_turned ? each(input, causal, rotary) : each(input, causal), along = to(seed, input.dtype());
      Tensors all;
      for (const Tensor& found : grad(out, with_parameters(input, each), {.seed = along, .retain_graph = true}))
        all.push_back(found);
      all.push_back(grad(grad(out, {input}, {.seed = along, .create_graph = true})[0], {input}, {.seed = along})[0]);
      all.push_back(out);
      return all;
    };
    const Tensors found = results(block, x), expected = results(wide, learnable_copies({x}, DType::f64, device())[0]);
    for (std::size_t i = 0; i < found.size(); ++i) expect_near(found[i], expected[i], dtype, printed("result ", i));
  }
}

/// The weights after some steps, which are replayed or are not.
Tensor trained(Device device, bool is_captured, const std::function<void(const nn::Module&)>& at_the_start,
               const std::function<void(const nn::Module&)>& between_steps) {
  manual_seed(5);
  nn::ModuleList<nn::TransformerBlock> blocks;
  blocks.emplace_back(64, 2),
      blocks.emplace_back(64, 2, nn::TransformerBlockOptions{.activation = silu, .gated = true});
  blocks.to(device);
  nn::SGD optimizer(blocks.parameters(), {.learning_rate = 0.1});
  const Pattern causal = patterns::causal(16);
  const auto step = [&](const Tensor& input) {
    at_the_start(blocks);
    optimizer.zero_grad();
    const Tensor middle = blocks[0](input, causal), loss = mean(pow(blocks[0](blocks[1](middle, causal), causal), 2));
    backward(loss);
    fill_(input, 0);  // A weight's gradient has been reading what this leads to.
    nn::clip_grad_norm_(blocks.parameters(), 0.5);
    optimizer.step();
    return loss;
  };
  CapturedStep captured(device, step);
  for (int i = 0; i < 6; ++i) {
    const Tensor input = randn({device.is_cuda() ? 200 : 1, 16, 64}, {DType::bf16, device});
    is_captured ? captured(input) : step(input);
    between_steps(blocks);
  }
  Tensors weights;
  for (const auto& [name, parameter] : blocks.parameters()) weights.push_back(flatten(detach(parameter)));
  return cat(weights);
}

TEST_P(WholeStep, AReplayHasTheBitsOfAPlainCallWheneverTheWeightsChange) {
  set_deterministic(true);
  const std::function<void(const nn::Module&)> rest = [](const nn::Module& /*model*/) {};
  const std::function<void(const nn::Module&)> shrink = [](const nn::Module& model) {
    const NoGrad no_grad;
    for (const auto& [name, parameter] : model.parameters()) parameter *= 0.9;
  };
  const std::function<void(const nn::Module&)> move_rows = [](const nn::Module& model) {
    const NoGrad no_grad;
    for (const auto& [name, parameter] : model.parameters())
      copy_(slice(parameter, 0, 1, 3), slice(parameter, 0, 3, 5));
  };
  for (const auto& [first, between] : {std::pair{rest, shrink}, {shrink, rest}, {move_rows, rest}}) {
    const Tensor plain = trained(device(), false, first, between);
    EXPECT_TRUE(all(eq(trained(device(), true, first, between), plain)).item<bool>());
  }
  set_deterministic(false);
}

TEST_P(WholeStep, AClippedStepIsClippingAndAStep) {
  const auto halve = [](const nn::ParameterUpdate& each) { each.parameter -= each.grad / 2; };
  for (const int kind : {0, 1, 2}) {
    for (const double limit : {0.5, 1e6}) {
      const auto results = [&](bool at_once) {
        manual_seed(1);
        const TensorMap all{{"long", leaf({5000}, DType::f32, device())},
                            {"table", leaf({9, 4}, DType::f32, device())},
                            {"wide", leaf({3}, DType::f64, device())}};
        nn::SGD sgd(all, {.learning_rate = 0.5, .momentum = 0.9});
        nn::AdamW adam(all, {.learning_rate = 0.5, .eps = 0.1});
        nn::CustomOptimizer custom(all, halve);
        nn::Optimizer& optimizer = *std::array<nn::Optimizer*, 3>{&sgd, &adam, &custom}.at(kind);
        backward(sum(pow(all.at("long"), 2)) + to(sum(all.at("wide")), DType::f32) +
                 sum(embedding(indices({1, 7, 1}), all.at("table"), {.sparse = true})));
        Tensors found{at_once ? optimizer.clipped_step(limit) : nn::clip_grad_norm_(all, limit)};
        if (at_once) {
          EXPECT_CLOSE(all.at("wide").grad(), {1, 1, 1});
        } else {
          optimizer.step();
        }
        for (const auto& [name, parameter] : all) found.push_back(detach(parameter));
        return found;
      };
      const Tensors found = results(true), expected = results(false);
      for (std::size_t i = 0; i < found.size(); ++i) EXPECT_CLOSE(found[i], expected[i]) << kind << ' ' << i;
    }
  }
  EXPECT_REFUSED(nn::SGD({learnable({1})}).clipped_step(-1), "clipped_step", "max_norm");
}

TEST_P(WholeStep, ALookupAddsToTheGradientSoFarAndLeavesASharedOneAlone) {
  const Tensor table = learnable({1, 2, 3, 4, 5, 6}, {3, 2}), seed = constant({1, 1, 1, 1, 1, 1}, {3, 2});
  const Tensor rows = embedding(indices({2, 0, 2}), table);
  EXPECT_CLOSE(grad(rows + table * 3, {table}, {.seed = seed, .retain_graph = true})[0], {4, 4, 3, 3, 5, 5});
  EXPECT_CLOSE(grad(rows + table, {table}, {.seed = seed})[0], {2, 2, 1, 1, 3, 3});
  EXPECT_CLOSE(seed, {1, 1, 1, 1, 1, 1});
}

TEST_P(WholeStep, AFusedReluKeepsItsSignsInPlaceOfItsInput) {
  const Tensor x = leaf({64, 64}, DType::f32, device());
  const int64_t before = memory_stats(device()).allocated;
  const Tensor out = [&] {
    const Tensor shifted = x + 0.5;
    return fuse([&] { return x + relu(shifted); });
  }();
  EXPECT_EQ(memory_stats(device()).allocated - before, x.numel() * (4 + 1));
  EXPECT_CLOSE(grad(sum(out), {x})[0], 1 + to(x > -0.5, DType::f32));
}

}  // namespace
}  // namespace lacuna::test
