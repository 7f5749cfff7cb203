#include <gtest/gtest-spi.h>
#include <lacuna/inspect/matchers.h>

#include <cmath>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using Function = std::function<Tensor(const Tensors&)>;
using Rule = std::function<Tensors(const Tensor& g, const Tensors& x)>;

LACUNA_DEVICE_SUITE(Gradcheck);

/// An op whose gradient is `rule`, right or wrong.
Function op_with(const Function& forward, const Rule& rule) {
  return [=](const Tensors& x) {
    return record("planted", detach(forward(x)), x, x, [rule](const RuleContext& c) { return rule(c.grad, c.saved); });
  };
}

void expect_caught(const Function& op, const Tensors& inputs, const testing::Matcher<std::string>& message) {
  for (const bool fast : {false, true}) {
    const CheckResult result = gradcheck(op, inputs, {.fast = fast});
    EXPECT_FALSE(result) << "fast: " << fast;
    EXPECT_THAT(result.message, message) << "fast: " << fast;
  }
}

Tensor square(const Tensors& x) { return x[0] * x[0]; }
Tensor sum_of_two(const Tensors& x) { return x[0] + x[1]; }

TEST_P(Gradcheck, CatchesAFlippedSign) {
  expect_caught(
      op_with(square, [](auto& g, auto& x) { return Tensors{-2 * x[0] * g}; }), {constant({3, 0.5})},
      testing::StartsWith(
          "the slope of the output, element [0] in input 0, element [0] (3) is -6 by the gradient rules, but 6 "
          "by finite differences\nthe gradient rule of planted at"));
}

TEST_P(Gradcheck, CatchesOnePercentInOneElementOfMany) {
  const Tensor factors = 2 + 0.02 * to(eq(reshape(arange(200, {DType::i64, device()}), {10, 20}), 147), DType::f64);
  expect_caught(op_with(square, [&](auto& g, auto& x) { return Tensors{factors * x[0] * g}; }),
                {ones({10, 20}, device())},
                AllOf(HasSubstr("input 0, element [7, 7]"), HasSubstr("is 2.02 by"), HasSubstr("but 2 by")));
}

TEST_P(Gradcheck, CatchesAMissingBroadcastSum) {
  const Tensors inputs{randn({3, 4}, device()), randn({4}, device())};
  expect_caught(op_with(sum_of_two, [](auto& g, auto& /*x*/) { return Tensors{g, g}; }), inputs,
                AllOf(HasSubstr("planted"), HasSubstr("[3, 4]"), HasSubstr("for input 1")));
  expect_caught(op_with(sum_of_two, [](auto& g, auto& /*x*/) { return Tensors{g, select(g, 0, 0)}; }), inputs,
                AllOf(HasSubstr("in input 1, element [0]"), HasSubstr("is 0 by"), HasSubstr("but 1 by")));
}

TEST_P(Gradcheck, CatchesAnOverwriteInPlaceOfAnAdd) {
  const auto pick = [&](const Tensors& x) { return index_select(x[0], 0, indices({0, 1, 1})); };
  const auto last_wins = [&](auto& g, auto& /*x*/) { return Tensors{index_select(g, 0, indices({0, 2}))}; };
  expect_caught(op_with(pick, last_wins), {constant({5, 6})},
                HasSubstr("the output, element [1] in input 0, element [1] (6) is 0"));
}

TEST_P(Gradcheck, CatchesAWrongTranspose) {
  const auto product = [](const Tensors& x) { return matmul(x[0], x[1]); };
  const auto rule = [](auto& g, auto& x) { return Tensors{matmul(g, transpose(x[1], 0, 1)), matmul(x[0], g)}; };
  expect_caught(op_with(product, rule), {randn({3, 3}, device()), randn({3, 3}, device())}, HasSubstr("in input 1"));
}

TEST_P(Gradcheck, CatchesANan) {
  expect_caught(
      op_with(square, [](auto& g, auto& x) { return Tensors{2 * g * x[0] * x[0] / x[0]}; }), {constant({1, 0})},
      testing::StartsWith("the gradient of input 0, element [1] (0) is NaN\nit stops being finite in planted"));
  expect_caught([](const Tensors& x) { return log(x[0]); }, {constant({1, -1})}, "the output, element [1] is NaN");
}

TEST_P(Gradcheck, CatchesARuleThatIgnoresItsUpstreamGradient) {
  expect_caught(op_with(square, [](auto& /*g*/, auto& x) { return Tensors{2 * x[0]}; }), {constant({3})},
                HasSubstr("not be linear"));
}

TEST_P(Gradcheck, CatchesAStrayDetach) {
  expect_caught([](const Tensors& x) { return exp(detach(x[0])); }, {constant({0})},
                HasSubstr("is 0 by the gradient rules, but 1"));
}

TEST_P(Gradcheck, PassesKinksAndSwitchesWithANote) {
  const std::vector<std::pair<Function, Tensor>> cases{
      {[](const Tensors& x) { return relu(x[0]); }, constant({-1, 0, 2, 0})},
      {[](const Tensors& x) { return relu(x[0]) - 2 * relu(-x[0]); }, constant({0})},
      {[](const Tensors& x) { return sign(x[0]) + x[0]; }, constant({0, 1})},
      {[](const Tensors& x) { return topk(x[0], 2).values; }, constant({1, 3, 1, 0})},
      {[&](const Tensors& x) { return gather(x[0] * to(constant({1, 10}), DType::f64), 0, topk(x[0], 1).indices); },
       constant({2, 2})}};
  for (const auto& [function, input] : cases) {
    for (const bool fast : {false, true}) {
      const CheckResult result = gradcheck(function, {input}, {.fast = fast, .second_order = true});
      EXPECT_TRUE(result) << result.message;
      EXPECT_THAT(result.message, HasSubstr("a kink or a jump at input 0")) << input;
    }
  }
  EXPECT_THAT(gradcheck(cases[0].first, {cases[0].second}).message, HasSubstr("element [1] (0) and at 1 more"));
}

TEST_P(Gradcheck, AKinkDoesNotHideAWrongRule) {
  const auto rule = [](auto& g, auto& x) { return Tensors{where(x[0] > 0, 1.01 * g, 0)}; };
  expect_caught(op_with([](const Tensors& x) { return relu(x[0]); }, rule), {constant({0})}, HasSubstr("in input 0"));
}

TEST_P(Gradcheck, CopesWithScaleInfinityAndEmptiness) {
  const auto passes = [](const Function& function, const Tensor& x) {
    const CheckResult result = gradcheck(function, {x});
    EXPECT_TRUE(result) << result.message;
    EXPECT_EQ(result.message, "");
  };
  passes([](const Tensors& x) { return log(x[0]); }, constant({1e-5, 1e12}));
  passes([](const Tensors& x) { return x[0] + 1e7; }, constant({0.25}));
  passes([](const Tensors& x) { return log_softmax(x[0]); }, constant({1, -kInf, 2}));
  EXPECT_TRUE(gradcheck([](const Tensors& x) { return cat(x); }, {constant({}), constant({1})}));
  passes(square, constant({1.5, 2}, {2}, DType::bf16));
}

TEST_P(Gradcheck, RaisesNoFalseAlarmNearTheEdgeOfADomain) {
  const TensorOptions options(DType::f64, device());
  const Tensor targets = constant({0, 1, 0.3, 1}, {4}, DType::f64);
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    manual_seed(seed);
    const Tensor tiny = exp(-30 * rand({4}, options)), small = randn({4}, options) * amin(tiny);
    const std::vector<std::tuple<const char*, Function, Tensor>> cases{
        {"log", [](const Tensors& x) { return log(x[0]); }, tiny},
        {"entropy", [](const Tensors& x) { return -sum(x[0] * log(x[0])); }, softmax(12 * randn({4}, options))},
        {"BCE", [&](const Tensors& x) { return binary_cross_entropy(x[0], targets); },
         where(rand({4}, options) < 0.5, tiny, 1 - tiny / 2)},
        {"norm", [](const Tensors& x) { return sqrt(sum(x[0] * x[0])); }, small},
        {"rms_norm", [](const Tensors& x) { return rms_norm(x[0], {.eps = 0}); }, small},
        {"layer_norm", [](const Tensors& x) { return layer_norm(x[0], {.eps = 0}); }, 1 + small + 1e-8 * targets}};
    for (const auto& [name, function, x] : cases)
      EXPECT_TRUE(gradcheck(function, {x}, {.fast = seed % 2 == 1, .seed = seed})) << name << ", seed " << seed;
  }
  const auto bce = [&](const Tensors& x) { return binary_cross_entropy(x[0], targets); };
  EXPECT_TRUE(gradcheck(bce, {constant({0, 1, 0, 0})}));
}

TEST_P(Gradcheck, CatchesAWrongRuleNearTheEdgeOfADomain) {
  const auto logarithm = [](const Tensors& x) { return log(x[0]); };
  for (const double tiny : {1e-7, 1e-13, 1e-100}) {
    const Tensor x = constant({0.5, tiny}, {2}, DType::f64);
    EXPECT_EQ(gradcheck(logarithm, {x}).message, "");
    expect_caught(op_with(logarithm, [=](auto& g, auto& in) { return Tensors{g / (in[0] + tiny / 100)}; }), {x},
                  HasSubstr(printed("in input 0, element [1] (", tiny, ")")));
  }
}

TEST_P(Gradcheck, FastModeBlamesTheElementWhoseRuleIsZero) {
  const auto steep_or_kinked = [](const Tensors& x) { return exp(x[0]) + abs(x[0]); };
  for (int64_t seed = 0; seed < 20; ++seed) {
    const Tensor places = arange(40, {DType::i64, device()}), is_dropped = places == seed;
    const Tensor x = where(is_dropped, 0.5, where(places > 36, 0, 10 * randn({40}, device())));
    const auto rule = [&](auto& g, auto& in) { return Tensors{where(is_dropped, 0, g * (exp(in[0]) + sign(in[0])))}; };
    EXPECT_THAT(gradcheck(op_with(steep_or_kinked, rule), {x}, {.fast = true}).message,
                HasSubstr(printed("in input 0, element [", seed, "] (0.5) is 0 by")));
  }
}

TEST_P(Gradcheck, FastModeStaysFastOnAnInputThatIsAllKinks) {
  int calls = 0;
  const auto counted = [&](const Tensors& x) { return ++calls, relu(x[0]); };
  EXPECT_TRUE(gradcheck(counted, {zeros({300}, device())}, {.fast = true}));
  const int for_fewer = std::exchange(calls, 0);
  EXPECT_TRUE(gradcheck(counted, {zeros({1200}, device())}, {.fast = true}));
  EXPECT_LT(calls, 1.2 * for_fewer);
}

TEST_P(Gradcheck, TheSharesOfATieMustAddUp) {
  const auto largest = [](const Tensors& x) { return amax(x[0]); };
  const auto larger = [](const Tensors& x) { return maximum(x[0], x[1]); };
  const Tensor x = constant({2, 1, 2, 2});
  for (const double share : {0.0, 0.5, 1.0}) {
    const auto rule = [=](auto& g, auto& in) {
      const Tensor top = to(in[0] == amax(in[0]), g.dtype());
      return Tensors{g * top * where(sum(top) > 1, share, ones_like(g))};
    };
    expect_caught(op_with(largest, rule), {x},
                  AllOf(HasSubstr("element [0] (2), moved together with the 2 tied"), HasSubstr("must add up")));
  }
  const auto both = [](auto& g, auto& in) { return Tensors{where(in[0] >= in[1], g, 0), where(in[1] >= in[0], g, 0)}; };
  const auto first = [](auto& g, auto& in) { return Tensors{where(in[0] >= in[1], g, 0), where(in[1] > in[0], g, 0)}; };
  const Tensors pair{constant({1, 5}), constant({3, 5})};
  expect_caught(op_with(larger, both), pair, HasSubstr("is 2 by the gradient rules, but 1"));
  EXPECT_TRUE(gradcheck(op_with(larger, first), pair));
  EXPECT_TRUE(gradcheck(larger, pair));
  EXPECT_TRUE(gradcheck(largest, {x}));
}

TEST(GradcheckOfKernels, CatchesARuleThatAssumesAContiguousUpstreamGradient) {
  const auto twice = [](const Tensors& x) { return 2 * x[0]; };
  const auto unchecked = [](const Tensor& g, const Tensors& /*x*/) {
    const auto* numbers = static_cast<const double*>(g.data_ptr());
    return Tensors{2 * tensor(std::vector(numbers, numbers + g.numel()), g.shape())};
  };
  const auto checked = [&](const Tensor& g, const Tensors& x) { return g.data<double>(), unchecked(g, x); };
  for (const Rule& rule : {Rule(unchecked), Rule(checked)})
    expect_caught(op_with(twice, rule), {randn({2, 3})}, HasSubstr("assumes that its upstream gradient is contiguous"));
}

TEST_P(Gradcheck, ChecksAKernelThatHasOnlyFloat32) {
  const auto op = [](double factor) {
    return op_with([](const Tensors& x) { return to(sin(x[0]), DType::f32); },
                   [=](auto& g, auto& x) { return Tensors{factor * g * cos(x[0])}; });
  };
  EXPECT_REFUSED(gradcheck(op(1), {constant({1})}), "{.dtype = DType::f32}");
  nn::TransformerBlock block(4, 2);
  block.to(device());
  const auto layer = [&](const Tensors& in) { return block(in[0], patterns::causal(3)); };
  for (int round = 0; round < 10; ++round) {
    const GradcheckOptions options{.fast = round > 0, .dtype = DType::f32};
    const Tensor x = randn({3, 4}, device());
    EXPECT_TRUE(gradcheck(op(1), {x}, options));
    EXPECT_FALSE(gradcheck(op(1.02), {x}, options));
    EXPECT_TRUE(gradcheck(layer, {x}, block, options));
  }
  EXPECT_THAT(
      gradcheck([](const Tensors& x) { return detach(x[0]) + 3e4; }, {constant({1})}, {.dtype = DType::f32}).message,
      HasSubstr("rounding errors hide every slope"));
  EXPECT_REFUSED(gradcheck(square, {constant({1})}, {.dtype = DType::f16}), "f64 or f32");
}

TEST_P(Gradcheck, ChecksSeveralModules) {
  nn::Linear first(2, 2), second(2, 1);
  first.to(device());
  second.to(device());
  const Tensor x = randn({3, 2}, device());
  EXPECT_THAT([&](const Tensors& in) { return second(first(in[0])); },
              HasCorrectGradients({x}, {first, second, first}));
  const auto cut = [&](const Tensors& in) { return linear(first(in[0]), detach(second.weight)); };
  EXPECT_THAT(gradcheck(cut, {x}, {first, second}).message, HasSubstr("in weight of module 1, element [0, 0]"));
  EXPECT_EQ(second.weight.dtype(), DType::f32);
}

TEST(CheckResults, ExpectTruePrintsTheMessage) {
  EXPECT_NONFATAL_FAILURE(EXPECT_TRUE(allclose(ones({2}), ones({3}))), "the shape is [2], not [3]");
}

TEST_P(Gradcheck, FreezesEveryGenerator) {
  Generator own(5);
  const auto noisy = [&](const Tensors& x) { return dropout(x[0], 0.5, own) * rand_like(x[0]); };
  EXPECT_THAT(noisy, HasCorrectGradients({randn({9}, device())}, {.second_order = true}));
  int calls = 0;
  EXPECT_THAT(gradcheck([&](const Tensors& x) { return x[0] * ++calls; }, {constant({1})}).message,
              HasSubstr("different results"));
}

TEST_P(Gradcheck, SecondOrderCatchesARuleThatIsNotRecorded) {
  const Function op = op_with(square, [](auto& g, auto& x) { return Tensors{2 * detach(x[0]) * g}; });
  EXPECT_THAT(op, HasCorrectGradients({constant({3})}));
  EXPECT_THAT(gradcheck(op, {constant({3})}, {.second_order = true}).message,
              HasSubstr("in the second derivatives, the slope of the gradient of input 0, element [0] in input 0"));
}

TEST_P(Gradcheck, TakesSparseInputsAndOutputs) {
  const Pattern pattern = patterns::causal(5);
  const CsrTensor csr(pattern, randn({15}, device()));
  const Tensor x = randn({5, 2}, device());
  EXPECT_THAT([](const CsrTensor& s, const Tensor& v) { return spmm(softmax(s), v); },
              HasCorrectGradients(std::tuple(csr, x), {.second_order = true}));
  EXPECT_THAT([](const BlockSparseTensor& s) { return softmax(s); },
              HasCorrectGradients(std::tuple(to_blocks(csr, 2))));
  EXPECT_THAT([](const CsrTensor& s) { return s * detach(s); }, Not(HasCorrectGradients(std::tuple(csr))));
}

TEST_P(Gradcheck, ChecksEveryFloatInput) {
  const auto function = [](const Tensors& x) { return Tensors{x[0] * x[1], argmax(x[0]), gather(x[0], 0, x[2])}; };
  const Tensor x = learnable({1, 2});
  EXPECT_TRUE(gradcheck(function, {x, constant({3, 4}), indices({1})}));
  EXPECT_FALSE(x.grad().defined());
  expect_caught(op_with(sum_of_two, [](auto& g, auto& /*x*/) { return Tensors{g, -g}; }), {x, constant({3, 4})},
                HasSubstr("in input 1"));
}

TEST_P(Gradcheck, ChecksWhatTheFunctionCaptures) {
  const Function wrong = op_with(square, [](auto& g, auto& x) { return Tensors{x[0] * g}; });
  for (const DType dtype : kFloats) {
    const Tensor x = constant({1, 2}, {2}, dtype), w = learnable({3, 4}, {2}, dtype), gain = x + 1;
    for (const Tensor& captured : {w, w * 2}) {
      expect_caught([&](const Tensors& in) { return in[0] * gain * wrong({unsqueeze(captured, 0)}); }, {x},
                    HasSubstr("in the tensor of shape [2] captured at " __FILE__));
      EXPECT_TRUE(
          gradcheck([&](const Tensors& in) { return in[0] * gain * square({captured}); }, {x}, {.second_order = true}));
      EXPECT_EQ(captured.dtype(), dtype);
    }
    EXPECT_EQ(gain.dtype(), dtype);
    EXPECT_FALSE(w.grad().defined());
    EXPECT_TRUE(gradcheck([&](const Tensors& in) { return gather(w, 0, in[0]); }, {indices({1})}));
    w.requires_grad(false);
    EXPECT_TRUE(gradcheck([&](const Tensors& in) { return in[0] * wrong({w}); }, {x}));
  }
}

TEST_P(Gradcheck, TolerancesFollowTheSizeOfTheSlopes) {
  for (const DType dtype : {DType::f64, DType::f32}) {
    for (const double size : {1e-20, 1e-8, 1.0, 1e8}) {
      const auto op = [&](double factor) {
        return op_with([=](const Tensors& x) { return size * sin(x[0]); },
                       [=](auto& g, auto& x) { return Tensors{factor * size * g * cos(x[0])}; });
      };
      for (const double factor : {1.0, -1.0, 0.0, 1.05}) {
        const GradcheckOptions options{.fast = size < 1e-10, .dtype = dtype};
        EXPECT_EQ(gradcheck(op(factor), {constant({0.3, -1, 2})}, options).passed, factor == 1)
            << printed(dtype, ", size ", size, ", factor ", factor);
      }
    }
  }
  const Function wrong = op_with(square, [](auto& g, auto& x) { return Tensors{-2 * x[0] * g}; });
  expect_caught([&](const Tensors& x) { return x[0] + 1e-8 * wrong({x[1]}); }, {constant({1}), constant({2})},
                HasSubstr("in input 1"));
}

TEST_P(Gradcheck, RoundingInsideTheFunctionIsNoFault) {
  // The loss of a sure prediction is the logarithm of 1 plus very little.
  const auto loss = [](const Tensors& x) { return cross_entropy(x[0], argmax(x[0], -1)); };
  for (int round = 0; round < 20; ++round) {
    const Tensor lead = where(arange(4, {DType::i64, device()}) == 0, round, zeros({4}, device()));
    EXPECT_TRUE(gradcheck(loss, {randn({3, 4}, device()) * 3 + lead}, {.fast = round % 2 == 1})) << round;
  }
}

TEST_P(Gradcheck, HonoursAnOptionThatEqualsAnotherDtypesDefault) {
  const Function op =
      op_with([](const Tensors& x) { return x[0] * 1; }, [](auto& g, auto& /*x*/) { return Tensors{1.0005 * g}; });
  const auto passes = [&](GradcheckOptions options) {
    options.dtype = DType::f32;
    return gradcheck(op, {constant({0})}, options).passed;
  };
  EXPECT_TRUE(passes({}));
  EXPECT_FALSE(passes({.rtol = 2e-5}));
  EXPECT_FALSE(passes({.rtol = 1e-5}));
}

TEST_P(Gradcheck, FailsWhereThereIsNoSlopeToCheck) {
  expect_caught([](const Tensors& x) { return 0 * x[0]; }, {constant({1})}, HasSubstr("no slope to check"));
  expect_caught([](const Tensors& x) { return pow(x[0], 3); }, {constant({0})}, HasSubstr("no slope to check"));
  expect_caught(square, {constant({})}, HasSubstr("no slope to check"));
  expect_caught([](const Tensors& x) { return sum(softmax(x[0])); }, {randn({5}, device())}, HasSubstr(" slope"));
  EXPECT_THAT(gradcheck([](const Tensors& x) { return x[0] + 0 * x[1]; }, {constant({1}), constant({2})}).message,
              HasSubstr("every slope in input 1 is about zero"));
}

TEST_P(Gradcheck, ChecksAModuleAndLeavesItAsItWas) {
  nn::TransformerBlock block(4, 2, {.dropout = 0.2, .hidden_features = 3});
  block.to(device());
  const Tensor x = randn({3, 4}, device()), weight = block.mlp.fc1.weight, before = clone(detach(weight));
  const Tensor loss = sum(block(x, patterns::causal(3)));
  EXPECT_THAT([&](const Tensors& in) { return block(in[0], patterns::causal(3)); },
              HasCorrectGradients({x}, block, {.fast = true, .second_order = true}));
  EXPECT_THAT(gradcheck([&](const Tensors& in) { return linear(in[0], detach(weight)); }, {x}, block).message,
              HasSubstr("in mlp.fc1.weight, element [0, 0]"));
  EXPECT_REFUSED(gradcheck([](const Tensors& in) { return to(in[0], DType::f32); }, {x}, block), "output 0 is f32");
  EXPECT_TRUE(equal(weight, before));
  backward(loss);
  EXPECT_EQ(weight.grad().dtype(), DType::f32);
}

TEST_P(Gradcheck, RefusesWhatItCannotCheck) {
  EXPECT_REFUSED(gradcheck(square, {indices({1})}), "no floating-point input");
  EXPECT_REFUSED(gradcheck([](const Tensors& x) { return argmax(x[0]); }, {constant({1})}), "no floating-point output");
  EXPECT_REFUSED(gradcheck(square, {constant({1})}, {.step = 0}), "step must be positive");
}

TEST_P(Gradcheck, JacobiansAndHessians) {
  const Tensor x = learnable({1, 2}), w = constant({1, 2, 3, 4, 5, 6}, {3, 2});
  EXPECT_CLOSE(jacobian(matmul(w, x * x), x), constant({2, 8, 6, 16, 10, 24}, {3, 2}));
  EXPECT_CLOSE(hessian(pow(select(x, 0, 0), 3) * select(x, 0, 1), x), constant({12, 3, 3, 0}, {2, 2}));
  EXPECT_CLOSE(hessian(sum(x), x), zeros({2, 2}));
  EXPECT_FALSE(x.grad().defined());
  EXPECT_REFUSED(hessian(x, x), "one element");
  EXPECT_REFUSED(jacobian(x, w), "x does not require");
}

TEST_P(Gradcheck, ProductsAgreeWithTheWholeMatrices) {
  const TensorOptions options(DType::f64, device());
  const Tensor x = randn({3, 2}, options).requires_grad(true), w = randn({2}, options).requires_grad(true);
  const Tensor v = randn_like(x), u = randn_like(w);
  const Tensor y = attention(x, tanh(x * w), x, patterns::causal(3)), loss = sum(y * y * y);
  const auto times = [](const Tensor& matrix, const Tensor& by, const Tensor& like) {
    return reshape(matmul(reshape(matrix, {like.numel(), -1}), reshape(by, {-1, 1})), like.shape());
  };
  EXPECT_CLOSE(jvp(y, x, v), times(jacobian(y, x), v, y));
  EXPECT_CLOSE(jvp(y, {x, w}, {v, u}), jvp(y, x, v) + times(jacobian(y, w), u, y));
  EXPECT_CLOSE(hvp(loss, x, v), times(hessian(loss, x), v, x));
  const Tensor mixed = jacobian(jacobian(loss, w, {.create_graph = true}), x);
  EXPECT_CLOSE(hvp(loss, {x, w}, {v, u})[1], hvp(loss, w, u) + times(mixed, v, w));
  EXPECT_CLOSE(hvp(sum(x), x, v), zeros_like(x));
  EXPECT_CLOSE(jvp(w * 2, x, v), zeros_like(w));
  EXPECT_FALSE(x.grad().defined());
  const auto products = [](const Tensors& in) {
    return jvp(sin(in[0]), in[0], in[1], {.create_graph = true}) *
           hvp(sum(exp(in[0])), in[0], in[1], {.create_graph = true});
  };
  EXPECT_TRUE(gradcheck(products, {u, u + 1}));
  EXPECT_REFUSED(jvp(y, x, u), "x has shape [3, 2], but v has [2]");
  EXPECT_REFUSED(hvp(y, x, v), "one element");
  EXPECT_REFUSED(jvp(op_with(square, [](auto& g, auto& in) { return Tensors{detach(2 * g * in[0])}; })({x}), x, v),
                 "not written in recorded ops");
}

TEST(AllCloseMatcher, TolerancesFollowTheSizeOfTheExpectedValues) {
  const Tensor exact = softmax(randn({4096}, DType::f64));
  for (const DType dtype : kFloats) {
    for (const double size : {1e-20, 1e-2, 1.0, 1e4}) {
      if (dtype == DType::f16 && size < 1e-10) continue;
      const Tensor expected = to(size * exact, dtype);
      EXPECT_THAT(expected, AllClose(size * exact)) << printed(dtype, ", size ", size);
      EXPECT_THAT(zeros_like(expected), Not(AllClose(expected)));
      EXPECT_THAT(1.1 * expected, Not(AllClose(expected)));
    }
  }
  EXPECT_THAT(tensor({1e-12, 1e-3}), AllClose(tensor({0.0, 1e-3})));
  EXPECT_THAT(tensor({1e-12}), Not(AllClose(tensor({0.0}))));
  EXPECT_THAT(tensor({0.0F, -1e9F}), Not(AllClose(tensor({0.5F, -1e9F}))));
  EXPECT_THAT(tensor({1.000001F}), Not(AllClose(tensor({1.0F}), {.rtol = 1e-8})));
}

TEST(TestSupport, SmallValuesDoNotPassAsZeros) {
  for (const DType dtype : kFloats) {
    for (const int64_t count : {3, 100}) {
      const Tensor small = 1e-4 * randn({count}, DType::f64), nothing = zeros({count}, dtype);
      const std::vector<double> expected = small.to_vector<double>();
      EXPECT_TRUE(is_close(to(small, dtype), expected));
      EXPECT_TRUE(is_close_in_norm(to(small, dtype), expected));
      EXPECT_FALSE(is_close(nothing, expected));
      EXPECT_FALSE(is_close_in_norm(nothing, expected));
      EXPECT_FALSE(is_close_in_norm(to(small, dtype), std::vector<double>(count)));
    }
  }
}

TEST(AllCloseMatcher, NamesTheWorstElement) {
  EXPECT_THAT(tensor({1.0F, 2.000001F}), AllClose(tensor({1.0, 2.0})));
  EXPECT_EQ(allclose(tensor({1.1, 2.0, 5.0}), tensor({1.0, 2.0, 3.0})).message,
            "2 of 3 elements differ; the worst is [2], which is 5, not 3");
  EXPECT_THAT(tensor({1.1}), AllClose(tensor({1.0}), {.atol = 0.2}));
  EXPECT_THAT(tensor({kInf, -kInf}), AllClose(tensor({kInf, -kInf})));
  EXPECT_THAT(tensor({1e300}), Not(AllClose(tensor({kInf}))));
  EXPECT_THAT(tensor({kNaN}), Not(AllClose(tensor({kNaN}))));
  EXPECT_THAT(tensor({kNaN}), AllClose(tensor({kNaN}), {.equal_nan = true}));
  EXPECT_THAT(tensor({INT64_MAX}), Not(AllClose(tensor({INT64_MAX - 1}))));
  EXPECT_EQ(allclose(ones({2}), ones({1, 2})).message, "the shape is [2], not [1, 2]");
  EXPECT_THAT(Tensor(), Not(AllClose(ones({2}))));
}

}  // namespace
}  // namespace lacuna::test
