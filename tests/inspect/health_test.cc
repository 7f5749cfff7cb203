#include <lacuna/inspect/matchers.h>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

LACUNA_DEVICE_SUITE(Health);

std::string at(int line) { return printed(" at ", __FILE__, ":", line); }

/// The message of a check that must fail.
std::string fault_of(const Tensor& loss, const TensorMap& parameters) {
  EXPECT_THAT(loss, Not(TrainsExactly(parameters)));
  return trains_exactly(loss, parameters).message;
}

struct Stack : nn::ModuleList<nn::Linear> {
  Stack(int depth, int64_t width, Device device) : x(randn({32, width}, device)) {
    for (int i = 0; i < depth; ++i) emplace_back(width, width);
    to(device);
  }

  Tensor loss(const std::function<Tensor(const Tensor&)>& activation) const {
    Tensor h = x;
    for (const nn::Linear& layer : *this) h = activation(layer(h));
    return cross_entropy(h, randint(0, x.size(1), {32}, {DType::i64, x.device()}));
  }

  static constexpr int kLayerLine = __LINE__ - 4;
  const Tensor x;
};

TEST_P(Health, BlamesManySigmoidsAndNotTheLoss) {
  const int line = __LINE__ + 1;
  const auto squash = [](const Tensor& h) { return sigmoid(h); };
  for (const int depth : {12, 20}) {
    for (const int64_t width : {8, 64}) {
      for (const bool is_xavier : {false, true}) {
        const Stack stack(depth, width, device());
        for (const nn::Linear& layer : stack) {
          if (is_xavier) nn::init::xavier_normal_(layer.weight);
        }
        EXPECT_THAT(fault_of(stack.loss(squash), stack.parameters()),
                    AllOf(testing::StartsWith("0.weight gets"), HasSubstr("vanished"),
                          HasSubstr("shrinks most in sigmoid" + at(line)), HasSubstr(printed("over ", depth, " calls")),
                          HasSubstr("more like it"), Not(HasSubstr("cross_entropy"))));
      }
    }
  }
  const Stack shallow(4, 16, device());
  EXPECT_THAT(shallow.loss(squash), TrainsExactly(shallow.parameters()));
  EXPECT_THAT(1e-6 * shallow.loss(squash), TrainsExactly(shallow.parameters()));
}

TEST_P(Health, BlamesAnExplosion) {
  const Stack stack(20, 32, device());
  for (const nn::Linear& layer : stack) nn::init::normal_(layer.weight, 0, 1.2);
  const Tensor loss = stack.loss(relu);
  EXPECT_GT(health_report(loss, stack.parameters()).parameters[0].gradient_norm, 1e12);
  EXPECT_THAT(
      fault_of(loss, stack.parameters()),
      AllOf(HasSubstr("has exploded; it grows most in linear" + at(Stack::kLayerLine)), Not(HasSubstr("vanish"))));
  EXPECT_THAT(loss, TrainsExactly(stack.parameters(), {.least_share = 0, .most_norm = 1e30}));
}

TEST_P(Health, BlamesDeadUnitsInAnyLayout) {
  const Tensor x = randn({16, 8}, device());
  const Tensor dead = cat({zeros({1}, device()), full({63}, -100, device())});
  const Tensor w = randn({64, 8}, device()).requires_grad(true), turned = randn({8, 64}, device()).requires_grad(true);
  const Tensor kernel = randn({64, 8, 3}, device()).requires_grad(true);
  const int line = __LINE__ + 1;
  const auto loss = [](const Tensor& h) { return mean(pow(dropout(relu(h), 0.1) - 1, 2)); };
  EXPECT_EQ(fault_of(loss(linear(x, w, dead)), {{"w", w}}),
            "w gets no gradient in 63 of its 64 rows: relu" + at(line) + " passes on only zeros for those units");
  EXPECT_THAT(fault_of(loss(matmul(x, turned) + dead), {{"w", turned}}), HasSubstr("64 columns: relu" + at(line)));
  EXPECT_THAT(fault_of(loss(conv1d(randn({2, 8, 9}, device()), kernel, dead)), {{"w", kernel}}),
              HasSubstr("64 rows: relu" + at(line)));
  EXPECT_THAT(fault_of(loss(linear(to(x, DType::bf16), w, dead)), {{"w", w}}), HasSubstr("relu" + at(line)));
  EXPECT_THAT(loss(linear(x, w, dead)), TrainsExactly({{"w", w}}, {.most_dead = 1}));
}

TEST_P(Health, BlamesKeysDetachedInsideAJointProjection) {
  nn::Linear qkv(8, 24);
  qkv.to(device());
  const Tensor x = randn({2, 6, 8}, device());
  const std::vector<std::function<Tensors(const Tensor&)>> projections{
      [&](const Tensor& in) { return split(qkv(in), 8, -1); },
      [&](const Tensor& in) { return unbind(reshape(qkv(in), {2, 6, 3, 8}), 2); },
      [&](const Tensor& in) {
        const Tensor all = qkv(in);
        return Tensors{slice(all, -1, 0, 8), slice(all, -1, 8, 16), slice(all, -1, 16, 24)};
      },
      [&](const Tensor& in) {
        const Tensors w = split(qkv.weight, 8);
        return Tensors{linear(in, w[0], sum(reshape(qkv.bias, {3, 8}), 0)), linear(in, w[1]), linear(in, w[2])};
      }};
  for (const auto& project : projections) {
    const int line = __LINE__ + 3;
    const auto layer = [&](const Tensors& in, bool is_cut) {
      const Tensors p = project(in[0]);
      const Tensor k = is_cut ? detach(p[1]) : p[1];
      return mean(pow(attention(p[0], k, p[2], patterns::causal(6)), 2));
    };
    EXPECT_THAT(layer({x}, false), TrainsExactly(qkv.parameters()));
    for (const Tensor& loss : {layer({x}, true), checkpoint([&](const Tensors& in) { return layer(in, true); }, {x})}) {
      EXPECT_THAT(fault_of(loss, qkv.parameters()),
                  AllOf(HasSubstr("weight gets no gradient in 8 of its 24 rows"), HasSubstr("a detach()" + at(line))));
    }
  }
}

TEST_P(Health, RowsThatABatchDoesNotUseAreNoFaultEvenBesideADetach) {
  nn::Embedding words(1000, 16), places(64, 16);
  nn::TransformerBlock block(16, 2, {.activation = relu});
  TensorMap parameters;
  for (const auto& [prefix, module] :
       std::map<std::string, nn::Module*>{{"w.", &words}, {"p.", &places}, {"b.", &block}}) {
    module->to(device());
    parameters.merge(module->parameters(), prefix);
  }
  for (int round = 0; round < 20; ++round) {
    const Tensor ids = randint(0, 1000, {2, 5}, {DType::i64, device()});
    const Tensor last = select(block(words(ids) + slice(places.weight, 0, 0, 5), patterns::causal(5)), 1, -1);
    EXPECT_THAT(mean(pow(last - detach(mean(last)), 2)), TrainsExactly(parameters));
  }
}

TEST_P(Health, AWeightThatStartsAtZeroOnlyDelaysThoseBehindIt) {
  const Tensor x = randn({4, 8}, device()), down = randn({2, 8}, device()).requires_grad(true);
  const Tensor up = zeros({8, 2}, device()).requires_grad(true), target = randn_like(x);
  const CheckResult lora = trains_exactly(mse_loss(linear(linear(x, down), up), target), {{"down", down}, {"up", up}});
  EXPECT_TRUE(lora);
  EXPECT_THAT(lora.message, HasSubstr("down gets no gradient until up has moved from zero"));
  const Tensor stuck = zeros_like(down).requires_grad(true);
  EXPECT_THAT(fault_of(mse_loss(linear(linear(x, stuck), up), target), {{"down", stuck}, {"up", up}}),
              HasSubstr("down gets no gradient: linear"));
}

TEST_P(Health, ReportsEachParameterInForwardOrder) {
  const Tensor first = learnable({3, 0, 4, 0}, {2, 2}), second = learnable({2, 0}), unused = learnable({1});
  const HealthReport report =
      health_report(sum(linear(constant({1, 0}), first) * second), {{"z <b>", first}, {"y", second}, {"a", unused}});
  EXPECT_EQ(printed(report),
            "parameter  shape   weight  gradient  idle rows  fault\n"
            "z <b>      [2, 2]  5       2         50%\n"
            "y          [2]     2       5         0%\n"
            "a          [1]     1       0         100%       no gradient\n"
            "failed: a gets no gradient: no recorded op leads from it to the output\n");
  EXPECT_THAT(to_svg(report), AllOf(HasSubstr("z &#60;b&#62;"), HasSubstr(">50%<"), HasSubstr(">no gradient<")));
  EXPECT_FALSE(first.grad().defined());
  EXPECT_REFUSED(health_report(sum(first), {{"w", first}}, {.most_dead = 2}), "health_report", "most_dead");
  EXPECT_REFUSED(health_report(sum(first), {{"w", Tensor()}}), "w", "undefined");
}

TEST_P(Health, AStepWithoutAnyGradientIsAnError) {
  const Tensor w = learnable({1}), idle = learnable({1});
  nn::AdamW adam({w, idle});
  nn::CustomOptimizer custom({w}, [](const nn::ParameterUpdate& update) { update.parameter -= update.grad; });
  for (nn::Optimizer* optimizer : std::array<nn::Optimizer*, 2>{&adam, &custom}) {
    EXPECT_REFUSED(optimizer->step(), "no parameter has a gradient", "backward()", "zero_grad()");
    EXPECT_REFUSED(optimizer->clipped_step(1), "no parameter has a gradient");
    backward(sum(w));
    const auto before = w.item<double>();
    optimizer->step();
    EXPECT_LT(w.item<double>(), before);
    optimizer->zero_grad();
  }
}

}  // namespace
}  // namespace lacuna::test
