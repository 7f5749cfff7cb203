// Each test is one mark, and its suite's name ends with its exercise's number.

#include <gmock/gmock.h>
#include <lacuna/inspect/matchers.h>

#include <cmath>

#include "examples/exercises/exercises.h"

namespace exercises {
namespace {

using autograd::leaf;
using autograd::Scalar;
using Tensors = std::vector<Tensor>;

Tensor random(const Shape& shape) { return randn(shape, DType::f64).requires_grad(true); }

// Exercise 1

/// Gives f both kinds of number, and compares the results and the gradients.
template <class Function>
void expect_as_in_lacuna(const std::vector<double>& point, const Function& f) {
  std::vector<Scalar> yours;
  Tensors theirs;
  for (const double value : point) {
    yours.push_back(leaf(value));
    theirs.push_back(tensor(value).requires_grad(true));
  }
  const Scalar result = f(yours);
  const Tensor expected = f(theirs);
  ASSERT_THAT(tensor(value_of(result)), AllClose(expected)) << "That is the value.";
  backward(result);
  backward(expected);
  for (std::size_t i = 0; i < point.size(); ++i) {
    const Tensor slope = theirs[i].grad().defined() ? theirs[i].grad() : tensor(0.0);
    ASSERT_THAT(tensor(grad_of(yours[i])), AllClose(slope, {.atol = 1e-9})) << "That is the slope in input " << i;
  }
}

TEST(Autograd1, ComputesValues) {
  EXPECT_EQ(value_of((leaf(2) + leaf(3)) * leaf(4) - leaf(1) / leaf(2)), 19.5);
  EXPECT_EQ(grad_of(leaf(2)), 0);
}

TEST(Autograd1, DifferentiatesArithmetic) {
  expect_as_in_lacuna({2, -3, 5, 7, 0.5}, [](const auto& x) { return (x[0] + x[1]) * x[2] - x[3] / x[4]; });
}

TEST(Autograd1, DifferentiatesFunctions) {
  expect_as_in_lacuna({0.5, 3, -0.7, 2, -2},
                      [](const auto& x) { return exp(x[0]) * log(x[1]) + tanh(x[2]) * relu(x[3]) + relu(x[4]); });
}

TEST(Autograd1, AddsTheGradientsOfAllReaders) {
  expect_as_in_lacuna({3}, [](const auto& x) { return x[0] * x[0] + x[0]; });
}

TEST(Autograd1, WaitsForAllReadersOfAResult) {
  for (int round = 0; round < 20; ++round) {
    const std::vector<int> choices = randint(0, 1000, {60}).to_vector<int>();
    expect_as_in_lacuna(randn({3}).to_vector<double>(), [&](auto made) {
      for (std::size_t i = 0; i < choices.size(); i += 2) {
        const auto other = made[choices[i] % made.size()];
        made.push_back(choices[i + 1] % 2 == 0 ? made.back() + other : tanh(made.back() * other));
      }
      return made.back();
    });
  }
}

// There are 2^60 paths.
TEST(Autograd1, VisitsEachNodeOnce) {
  expect_as_in_lacuna({1}, [](auto x) {
    for (int i = 0; i < 60; ++i) x[0] = x[0] + x[0];
    return x[0];
  });
}

TEST(Autograd1, WalksAndFreesALongChain) {
  const Scalar x = leaf(2);
  Scalar total = leaf(0);
  const std::weak_ptr<autograd::Node> first = total.node;
  for (int i = 0; i < 300000; ++i) total = total + x;
  backward(total);
  EXPECT_EQ(grad_of(x), 300000);
  total = x;
  EXPECT_TRUE(first.expired()) << "The chain outlives its result.";
}

// Exercise 2

/// The op must be the only one on its tape, so that its own rule is what is checked.
void expect_right_rule(const std::function<Tensor(const Tensors&)>& op, const Tensors& inputs, const Tensor& expected,
                       const GradcheckOptions& options = {}) {
  ASSERT_THAT(op(inputs), AllClose(expected));
  ASSERT_EQ(Tape(op(inputs)).size(), 1) << "The op must record itself, and nothing else.";
  EXPECT_THAT(op, HasCorrectGradients(inputs, options));
}

TEST(Rules2, Logistic) {
  const Tensor x = random({5});
  expect_right_rule([](const Tensors& in) { return rules::logistic(in[0]); }, {x}, sigmoid(x));
}

TEST(Rules2, ScaleColumns) {
  const Tensor x = random({3, 4}), gains = random({4});
  expect_right_rule([](const Tensors& in) { return rules::scale_columns(in[0], in[1]); }, {x, gains}, x * gains);
}

TEST(Rules2, Product) {
  const Tensor a = random({2, 3}), b = random({3, 4});
  expect_right_rule([](const Tensors& in) { return rules::product(in[0], in[1]); }, {a, b}, matmul(a, b));
}

TEST(Rules2, LookUp) {
  const Tensor table = random({5, 3}), ids = tensor<std::int64_t>({2, 0, 2, 3});
  expect_right_rule([&](const Tensors& in) { return rules::look_up(in[0], ids); }, {table}, embedding(ids, table));
}

TEST(Rules2, Surprise) {
  const Tensor targets = tensor<std::int64_t>({3, 0, 3});
  for (const Tensor& logits : {random({3, 4}), (randn({3, 4}, DType::f64) + 2000).requires_grad(true)}) {
    expect_right_rule([&](const Tensors& in) { return rules::surprise(in[0], targets); }, {logits},
                      cross_entropy(logits, targets));
  }
}

void check_unit_rows(const GradcheckOptions& options) {
  const Tensor x = random({3, 4});
  expect_right_rule([](const Tensors& in) { return rules::unit_rows(in[0]); }, {x}, 2 * normalize(x), options);
}

TEST(Rules2, UnitRows) { check_unit_rows({}); }
TEST(Rules2, UnitRowsToSecondOrder) { check_unit_rows({.second_order = true}); }

// Exercise 3

Tensor loss_of(const Tensor& out) { return mse_loss(out, randn_like(out)); }

TEST(Bugs3, EveryLayerOfTheClassifierIsAmongItsParameters) {
  const bugs::Classifier model;
  const Tensor of_each = loss_of(model.hidden(randn({8, 4}))) + loss_of(model.head(randn({8, 16})));
  EXPECT_THAT(of_each, TrainsExactly(model.parameters()));
}

TEST(Bugs3, TheClassifierLearns) {
  const bugs::Classifier model;
  const Tensor x = randn({32, 4});
  ASSERT_THAT(loss_of(model(x)), TrainsExactly(model.parameters()));
  EXPECT_THAT(model(x), AllClose(model.head(relu(model.hidden(x)))));
}

TEST(Bugs3, EachStepFollowsItsOwnGradient) {
  const nn::Linear model(3, 2);
  nn::SGD optimizer(model.parameters(), {.learning_rate = 0.5});
  const Tensor x = randn({8, 3}), target = randn({8, 2});
  for (int step = 0; step < 2; ++step) {
    const Tensor expected = model.weight - 0.5 * grad(mse_loss(model(x), target), {model.weight})[0];
    bugs::train_step(model, optimizer, x, target);
    ASSERT_THAT(model.weight, AllClose(expected));
  }
}

TEST(Bugs3, TheFirstOfManyLayersLearns) {
  nn::ModuleList<nn::Linear> layers;
  for (int i = 0; i < 12; ++i) layers.emplace_back(8, 8);
  EXPECT_THAT(loss_of(bugs::refine(layers, randn({16, 8}))), TrainsExactly(layers.parameters()));
}

TEST(Bugs3, QueriesKeysAndValuesAllLearn) {
  const nn::Linear qkv(8, 24, {.bias = false});
  EXPECT_THAT(loss_of(bugs::self_attend(qkv, randn({2, 6, 8}))), TrainsExactly(qkv.parameters()));
}

TEST(Bugs3, AttentionIsCausal) {
  const nn::Linear qkv(8, 24);
  const auto layer = [&](const Tensor& x) { return bugs::self_attend(qkv, x); };
  ASSERT_THAT(layer, IsCausal(randn({2, 6, 8})));
  EXPECT_THAT(layer, DependsExactlyOn(patterns::causal(6), randn({2, 6, 8})));
}

TEST(Bugs3, TheShiftLooksOnlyBack) {
  const Pattern one_back = patterns::causal(5) & patterns::window(5, 1);
  EXPECT_THAT(bugs::normalise_and_shift, DependsExactlyOn(one_back, randn({3, 5, 4}), {.samples_mix = true}));
}

TEST(Bugs3, TheNormKeepsSamplesApart) {
  const Tensor x = random({3, 5, 4});
  ASSERT_THAT(bugs::normalise_and_shift, IsCausal(x));
  EXPECT_THAT(select(bugs::normalise_and_shift(x), 1, 0),
              AllClose(layer_norm(select(x, 1, 0), {.eps = 1e-30}), {1e-3}));
}

TEST(Bugs3, TheGateHasRightGradients) {
  const Tensor x = random({3, 4}), weight = random({4, 2});
  ASSERT_THAT(bugs::gate, HasCorrectGradients(std::tuple(x, weight)));
  EXPECT_THAT(bugs::gate(x, weight), AllClose(softplus(matmul(x, weight)) * silu(matmul(x, weight))));
}

// Exercise 4

constexpr double kHidden = -std::numeric_limits<double>::infinity();

online::Summary summary_of(const Tensor& scores, const Tensor& values) {
  online::Summary summary;
  for (std::int64_t i = 0; i < scores.numel(); ++i)
    summary = online::add(summary, scores[i].item<double>(), values[i].item<double>());
  return summary;
}

void expect_softmax(const online::Summary& summary, const Tensor& scores, const Tensor& values) {
  EXPECT_THAT(tensor(mean_of(summary)), AllClose(sum(softmax(scores) * values)));
  EXPECT_THAT(tensor(log_sum_exp(summary)), AllClose(logsumexp(scores)));
}

TEST(OnlineSoftmax4, AgreesWithSoftmax) {
  const Tensor scores = random({20}), values = random({20});
  expect_softmax(summary_of(scores, values), scores, values);
}

TEST(OnlineSoftmax4, TakesScoresOfAnySize) {
  const Tensor values = random({4});
  for (const Tensor& scores : {tensor({-2000.0, 999.0, 1000.0, 0.0}), tensor({-1001.0, -1000.0, -1002.0, -3000.0})})
    expect_softmax(summary_of(scores, values), scores, values);
}

TEST(OnlineSoftmax4, IgnoresHiddenPairs) {
  const Tensor scores = tensor({kHidden, kHidden, 1.0, kHidden, 2.0}), values = random({5});
  expect_softmax(summary_of(scores, values), scores, values);
  EXPECT_EQ(mean_of(online::Summary()), 0);
  EXPECT_EQ(mean_of(online::add({}, kHidden, 7)), 0);
}

TEST(OnlineSoftmax4, MergesPartsInAnyOrder) {
  const Tensor scores = random({9}) + 1000, values = random({9});
  const auto part = [&](int begin, int end) { return summary_of(scores[{begin, end}], values[{begin, end}]); };
  expect_softmax(merge(merge(part(0, 2), part(2, 7)), part(7, 9)), scores, values);
  expect_softmax(merge(merge(part(0, 0), part(0, 0)), merge(part(4, 9), part(0, 4))), scores, values);
}

// Exercise 5

/// Query 2 has no key, and no query has key 6.
Pattern scattered() {
  return Pattern::from_coo(tensor<std::int64_t>({0, 0, 0, 1, 3, 3, 4, 4, 4}),
                           tensor<std::int64_t>({0, 2, 5, 2, 1, 2, 0, 3, 4}), {5, 7});
}

TEST(SparseAttention5, AgreesWithAttention) {
  const Tensor q = random({6, 4}), k = random({6, 4}), v = random({6, 3});
  EXPECT_THAT(sparse_attention(q, k, v, patterns::causal(6)), AllClose(attention(q, k, v, patterns::causal(6))));
}

TEST(SparseAttention5, TakesEmptyRowsAndLargeScores) {
  const Tensor q = 3000 * random({5, 4}), k = random({7, 4}), v = random({7, 3});
  EXPECT_THAT(sparse_attention(q, k, v, scattered()), AllClose(attention(q, k, v, scattered())));
}

TEST(SparseAttention5, HasRightGradients) {
  const Tensors in{random({5, 4}), random({7, 4}), random({7, 3})};
  expect_right_rule([](const Tensors& x) { return sparse_attention(x[0], x[1], x[2], scattered()); }, in,
                    attention(in[0], in[1], in[2], scattered()));
}

void expect_gradient_of_attention(const Tensor& x, const Pattern& pattern) {
  EXPECT_THAT(grad(sum(sparse_attention(x, x, x, pattern)), {x})[0],
              AllClose(grad(sum(attention(x, x, x, pattern)), {x})[0]));
}

TEST(SparseAttention5, KeepsNothingForEachEntry) {
  const Tensor x = random({64, 2});
  const auto saved = [&](int radius) {
    const Tape tape(sparse_attention(x, x, x, patterns::window(64, radius)));
    EXPECT_EQ(tape.size(), 1) << "The op must record itself, and nothing else.";
    return tape[0].saved_bytes;
  };
  EXPECT_EQ(saved(1), saved(30));
  expect_gradient_of_attention(x, patterns::window(64, 30));
}

// All pairs would be ten billion.
TEST(SparseAttention5, WorksOnlyOnTheEntries) {
  expect_gradient_of_attention(random({100000, 2}), patterns::window(100000, 1));
}

}  // namespace
}  // namespace exercises

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
