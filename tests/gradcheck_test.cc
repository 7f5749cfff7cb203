#include <lacuna/inspect/matchers.h>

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
    const GradcheckResult result = gradcheck(op, inputs, {.fast = fast});
    EXPECT_FALSE(result) << "fast: " << fast;
    EXPECT_THAT(result.message, message) << "fast: " << fast;
  }
}

Tensor square(const Tensors& x) { return x[0] * x[0]; }
Tensor sum_of_two(const Tensors& x) { return x[0] + x[1]; }

TEST_P(Gradcheck, CatchesAFlippedSign) {
  expect_caught(op_with(square, [](auto& g, auto& x) { return Tensors{-2 * x[0] * g}; }), {constant({3, 0.5})},
                "the slope of the output, element [0] in input 0, element [0] (3) is -6 by the gradient rules, but 6 "
                "by finite differences");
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
  expect_caught(op_with(square, [](auto& g, auto& x) { return Tensors{2 * g * x[0] * x[0] / x[0]}; }),
                {constant({1, 0})}, "the gradient of input 0, element [1] (0) is NaN");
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
      const GradcheckResult result = gradcheck(function, {input}, {.fast = fast, .second_order = true});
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
    const GradcheckResult result = gradcheck(function, {x});
    EXPECT_TRUE(result) << result.message;
    EXPECT_EQ(result.message, "");
  };
  passes([](const Tensors& x) { return log(x[0]); }, constant({1e-5, 1e12}));
  passes([](const Tensors& x) { return x[0] + 1e7; }, constant({0.25}));
  passes([](const Tensors& x) { return log_softmax(x[0]); }, constant({1, -kInf, 2}));
  passes(square, constant({}));
  passes(square, constant({1.5, 2}, {2}, DType::bf16));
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

TEST_P(Gradcheck, ChecksOnlyTheLearnableInputsIfThereAreAny) {
  const auto function = [](const Tensors& x) {
    return Tensors{x[0] * detach(x[1]), argmax(x[0]), gather(x[0], 0, x[2])};
  };
  const Tensor x = learnable({1, 2});
  EXPECT_TRUE(gradcheck(function, {x, constant({3, 4}), indices({1})}));
  EXPECT_FALSE(gradcheck(function, {detach(x), constant({3, 4}), indices({1})}));
  EXPECT_FALSE(x.grad().defined());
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
