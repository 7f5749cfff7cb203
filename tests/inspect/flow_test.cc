#include <lacuna/inspect/matchers.h>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

LACUNA_DEVICE_SUITE(Flow);
LACUNA_DEVICE_SUITE(Hooks);
LACUNA_DEVICE_SUITE(Recomputing);

std::string at(int line) { return printed(" at ", __FILE__, ":", line); }

TEST_P(Flow, GoesByPosition) {
  const Tensor x = randn({2, 8, 4}, device()).requires_grad(true);
  const Tensor y = attention(x, x, x, patterns::causal(8) & patterns::window(8, 2));
  for (int64_t to = 0; to < 8; ++to) EXPECT_EQ(flows_to(y, x, {.from = 5, .to = to}).passed, to >= 3 && to <= 5);
  EXPECT_THAT(y, Not(FlowsTo(x, {.dim = 1, .from = 5, .to = 6})));
  EXPECT_THAT(softmax(x), FlowsTo(x));
  EXPECT_FALSE(x.grad().defined());
  EXPECT_REFUSED(flows_to(y, x, {.dim = 1, .to = 8}), "index 8 is out of range");
  EXPECT_REFUSED(flows_to(y, detach(x)), "x does not require a gradient");
}

TEST_P(Flow, PositionsAreTokensUnlessADimIsGiven) {
  const Tensor x = randn({8, 8, 4}, device()).requires_grad(true), y = attention(x, x, x);
  EXPECT_THAT(y, FlowsTo(x, {.from = 2, .to = 5}));
  EXPECT_THAT(sum(y, -1), FlowsTo(x, {.from = 2, .to = 5}));
  EXPECT_THAT(sum(x * x, -1), Not(FlowsTo(x, {.from = 2, .to = 5})));
  EXPECT_THAT(y, Not(FlowsTo(x, {.dim = 0, .from = 2, .to = 5})));
  const Tensor v = learnable({1, 2});
  EXPECT_THAT(v * v, AllOf(FlowsTo(v, {.from = 1, .to = 1}), Not(FlowsTo(v, {.from = 0, .to = 1}))));
}

TEST_P(Flow, RoundingErrorAndNanAreNoGradient) {
  for (const DType dtype : kFloats) {
    const Tensor x = randn({6, 8}, {dtype, device()}).requires_grad(true);
    EXPECT_THAT(mean(softmax(x)), Not(FlowsTo(x))) << dtype;
    EXPECT_THAT(1e-3 * softmax(x), FlowsTo(x)) << dtype;
  }
  const Tensor zero = learnable({0});
  EXPECT_REFUSED(flows_to(0 * sqrt(zero), zero), "not finite", "sqrt");
}

TEST_P(Flow, NamesTheDetachThatCutIt) {
  const Tensor x = learnable({1}), w = learnable({2}), unused = learnable({3});
  const int line = __LINE__;
  const Tensor from_x = detach(exp(x));
  const Tensor from_w = detach(w);
  for (const Tensor& out : {from_x * 2 + from_w, from_x * w + from_w}) {
    EXPECT_EQ(flows_to(out, x).message, "no gradient arrives: the way is cut by a detach()" + at(line + 1));
    EXPECT_THAT(flows_to(out, unused).message, HasSubstr("no recorded op leads"));
  }
}

TEST_P(Flow, NamesTheScopeOrTheConversionThatCutIt) {
  const Tensor x = learnable({1.5}), w = learnable({2});
  Tensor hidden;
  const int line = __LINE__ + 2;
  {
    const NoGrad no_grad;
    hidden = tanh(x * 2);
  }
  EXPECT_THAT(flows_to(hidden * w, x).message, HasSubstr("the NoGrad scope" + at(line)));
  EXPECT_THAT(flows_to(to(to(x, DType::i32), DType::f32), x).message, HasSubstr("whole numbers" + at(__LINE__)));
}

TEST_P(Flow, NamesADeadActivationAndTheParametersBehindIt) {
  nn::MLP mlp(2, 3, 1, {.activation = relu});
  mlp.to(device());
  const Tensor x = randn({5, 2}, device());
  const auto hidden = [&] { return mlp.fc1(x); };
  EXPECT_THAT(sum(mlp.fc2(tanh(hidden()))), TrainsExactly(mlp.parameters()));
  const int line = __LINE__ + 1;
  const Tensor loss = sum(mlp.fc2(relu(hidden() - 100)));
  EXPECT_THAT(trains_exactly(loss, mlp.parameters()).message,
              AllOf(HasSubstr("fc1.weight gets no gradient: relu" + at(line)),
                    HasSubstr("fc2.weight gets no gradient: linear"), Not(HasSubstr("fc2.bias"))));
}

TEST_P(Flow, NamesWhereAGradientStopsBeingFiniteOrCancels) {
  const Tensor w = learnable({0, 1});
  const int line = __LINE__ + 1;
  const Tensor loss = sum(sqrt(w * 2));
  EXPECT_THAT(trains_exactly(loss, {{"w", w}}).message, HasSubstr("stops being finite in sqrt" + at(line)));
  EXPECT_THAT(flows_to(w * 2 - w * 2, w).message, HasSubstr("add up to zero"));
}

TEST_P(Flow, TrainsExactlyKnowsWhatIsMeantToBeFrozen) {
  nn::MLP mlp(2, 3, 1);
  mlp.to(device());
  const auto loss = [&] { return sum(mlp(randn({5, 2}, device()))); };
  const TrainingCheckOptions on_purpose{.frozen = mlp.fc1.parameters()};
  EXPECT_THAT(trains_exactly(loss(), mlp.parameters(), on_purpose).message,
              HasSubstr("weight is meant to be frozen, but is learnable"));
  mlp.fc1.weight.requires_grad(false);
  EXPECT_EQ(trains_exactly(loss(), mlp.parameters()).message,
            "fc1.weight is frozen; if it is meant to be, list it in .frozen");
  EXPECT_THAT(mlp.fc1.weight, IsFrozen());
  EXPECT_EQ(is_frozen(mlp.fc1.parameters()).message, "bias is learnable");
  mlp.fc1.bias.requires_grad(false);
  EXPECT_THAT(loss(), TrainsExactly(mlp.parameters(), on_purpose));
  EXPECT_THAT(trains_exactly(loss(), mlp.fc1.parameters(), on_purpose).message, HasSubstr("trains nothing"));
  EXPECT_REFUSED(is_frozen(TensorMap()), "no parameters");
  EXPECT_REFUSED(trains_exactly(mlp.fc2.weight, mlp.parameters()), "one element");
}

TEST_P(Flow, TrainsExactlyFindsALeafThatIsNotAParameter) {
  const Tensor w = learnable({1, 2}), gain = learnable({3});
  const int line = __LINE__ + 1;
  const Tensor loss = sum(w * gain);
  EXPECT_THAT(trains_exactly(loss, {{"w", w}}).message,
              HasSubstr("a learnable leaf of shape [1], which mul reads" + at(line) + ", is not among the parameters"));
  EXPECT_THAT(loss, TrainsExactly({{"w", w}}, {.inputs = {gain}}));
  backward(loss);
  EXPECT_EQ(gain.grad().item<double>(), 3);  // Nothing of the check stays on the tape.
}

TEST_P(Flow, TrainsExactlyFindsAVanishedGradient) {
  const Tensor w = learnable({-62.5});
  const int line = __LINE__ + 1;
  const Tensor loss = sum(exp(w) / 2 * 2);
  EXPECT_THAT(trains_exactly(loss, {{"w", w}}).message,
              HasSubstr("w gets a gradient of norm 7.2e-28, which has vanished; it shrinks most in exp" + at(line)));
  EXPECT_THAT(loss, TrainsExactly({{"w", w}}, {.least_norm = 1e-30}));
}

TEST_P(Flow, TrainsExactlyTellsRoundingErrorFromAGradientInEveryDtype) {
  int noisy = 0;
  for (int round = 0; round < 20; ++round) {
    const TensorOptions options(kFloats[round % 4], device());
    SCOPED_TRACE(printed("round ", round, ", ", options.dtype));
    const Tensor x = randn({6, 8}, options).requires_grad(true);
    const CheckResult constant_loss = trains_exactly(mean(softmax(x)), {{"x", x}}, {.least_norm = 0});
    EXPECT_THAT(constant_loss.message,
                AllOf(testing::ContainsRegex("rounding error|no gradient"), HasSubstr("softmax")));
    noisy += constant_loss.message.find("rounding error") != std::string::npos ? 1 : 0;

    nn::TransformerBlock block(8, 2);
    block.to(device());
    block.to(options.dtype);
    const auto layer = [&](const Tensors& in) { return block(in[0], patterns::causal(6)); };
    const Tensor y = checkpoint(layer, {layer({x})});
    EXPECT_THAT(mean(y * y), TrainsExactly(block.parameters(), {.inputs = {x}}));
  }
  EXPECT_GT(noisy, 5);
}

TEST_P(Hooks, SeeTheWholeGradientOnceAndMayReplaceIt) {
  const Tensor x = learnable({3}), h = x * 2, loss = sum(h * h + x);
  std::vector<double> seen;
  const auto look = [&](const Tensor& gradient) { seen.push_back(gradient.item<double>()); };
  register_hook(h, look);
  HookHandle halving = register_hook(h, [](const Tensor& gradient) { return gradient / 2; });
  register_hook(x, look);
  h.retain_grad();
  backward(loss, {.retain_graph = true});
  EXPECT_THAT(seen, testing::ElementsAre(12, 13));
  EXPECT_CLOSE(h.grad(), {6});
  halving.remove();
  halving.remove();
  EXPECT_CLOSE(grad(loss, {x})[0], {25});
  EXPECT_THAT(seen, testing::ElementsAre(12, 13, 12, 25));
}

TEST_P(Hooks, AFaultyOneChangesNothing) {
  const Tensor x = learnable({3, 4});
  HookHandle handle = register_hook(x, [](const Tensor& gradient) { return sum(gradient); });
  EXPECT_REFUSED(backward(sum(x * 2)), "a hook returned [] f32");
  handle.remove();
  register_hook(x, [](const Tensor& gradient) { gradient *= 2; });
  EXPECT_REFUSED(backward(sum(x * 2)), "a hook changed its gradient in place");
  EXPECT_FALSE(x.grad().defined());
  EXPECT_REFUSED(register_hook(constant({1}), [](const Tensor& gradient) { return gradient; }), "does not require");
}

TEST_P(Hooks, FollowAParameterThatIsConverted) {
  nn::Linear layer(1, 1);
  register_hook(layer.bias, [](const Tensor& gradient) { return -gradient; });
  layer.to(device());
  layer.to(DType::f64);
  backward(layer(constant({1}, {1}, DType::f64)));
  EXPECT_CLOSE(layer.bias.grad(), {-1});
}

TEST_P(Recomputing, GivesTheSameGradientsInLessMemory) {
  nn::TransformerBlock block(16, 2, {.dropout = 0.3});
  block.to(device());
  const Pattern pattern = patterns::causal(32);
  const Tensor x = randn({2, 32, 16}, device()).requires_grad(true), upstream = randn_like(x);
  Tensors wanted{x};
  for (const auto& [name, parameter] : block.parameters()) wanted.push_back(parameter);
  const auto layer = [&](const Tensors& in) { return block(in[0], pattern); };
  const auto run = [&](bool recomputes) {
    manual_seed(3);
    const int64_t before = memory_stats(device()).allocated;
    Tensor h = x;
    for (int i = 0; i < 3; ++i) h = recomputes ? checkpoint(layer, {h}) : layer({h});
    const int64_t kept = memory_stats(device()).allocated - before;
    const Tensors gradients = grad(h, wanted, {.seed = upstream});
    return std::tuple(gradients, kept, default_generator().draws());
  };
  const auto [plain, plain_bytes, plain_draws] = run(false);
  const auto [found, bytes, draws] = run(true);
  for (std::size_t i = 0; i < plain.size(); ++i) EXPECT_CLOSE(found[i], plain[i]);
  EXPECT_LT(bytes, plain_bytes / 8);
  EXPECT_EQ(draws, plain_draws);
}

TEST_P(Recomputing, NestsAndHasSeveralOutputsAndSecondDerivatives) {
  const auto function = [](const Tensors& x) {
    // One input leads to another, one is used without being passed, and one output is an input.
    const Tensor later = sin(x[0]), &outside = x[1];
    const auto inner = [outside](const Tensors& in) { return dropout(in[0] * in[1] * outside, 0.3); };
    return checkpoint([inner](const Tensors& in) { return Tensors{exp(checkpoint(inner, in)), in[0], argmax(in[1])}; },
                      {x[0], later});
  };
  EXPECT_THAT(function, HasCorrectGradients({randn({6}, device()), randn({6}, device())}, {.second_order = true}));
}

TEST_P(Recomputing, RunsAHookOutsideItOnce) {
  const Tensor x = learnable({3});
  register_hook(x, [](const Tensor& gradient) { return gradient * 10; });
  backward(checkpoint([](const Tensors& in) { return in[0] * in[0]; }, {x}));
  EXPECT_CLOSE(x.grad(), {60});
}

TEST_P(Recomputing, RefusesAFunctionWhoseWorldHasChanged) {
  const Tensor x = learnable({3}), shift = constant({1});
  Tensor factor = x * 2;
  const auto function = [&](const Tensors& in) { return exp(in[0] + shift) * factor; };
  const Tensor first = checkpoint(function, {x});
  shift += 1;
  EXPECT_REFUSED(backward(first), "checkpoint", "changed in place");
  const Tensor second = checkpoint(function, {x});
  factor = x * 3;
  EXPECT_REFUSED(backward(second), "checkpoint", "did something else");
}

TEST_P(Flow, AnomaliesInTheBackwardPassAreNamedButMasksAreNot) {
  const DetectAnomaly checks;
  const Tensor x = learnable({0, 1});
  backward(sum(softmax(pad(masked_fill(x, x > 0, -kInf), {1, 0}, -kInf))));
  EXPECT_REFUSED(backward(sum(sqrt(x))), "sqrt: a gradient has an infinity at element [0]", "flow_test.cc");
  const Tensor zero = learnable({0});
  EXPECT_REFUSED(backward(zero * 3e38 + zero * 3e38), "an infinity");
}

}  // namespace
}  // namespace lacuna::test
