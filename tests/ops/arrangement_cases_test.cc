// Ops that sort, count, scatter and rearrange, einsum, and the losses on distributions.

#include <algorithm>
#include <cmath>

#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

using Op = Tensor (*)(const Tensors& x);
using Element = std::function<double(const Arrays& x, const Index& i)>;

OpCase by_element(const std::string& name, const std::vector<Input>& inputs,
                  const std::function<Tensor(const Tensors&)>& op, const Index& shape, const Element& element) {
  return {name, inputs, op,
          [=](const Arrays& x) { return Array(shape, [&](const Index& i) { return element(x, i); }); }};
}

/// An op on one input [3, 5, 6].
OpCase on_one(const std::string& name, Op op, const Index& shape, const Element& element) {
  return by_element(name, {{{3, 5, 6}}}, op, shape, element);
}

Tensor beside(const Tensors& x, const Index& values, const Shape& shape) {
  return tensor(values, shape, x[0].device());
}
Tensor beside(const Tensors& x, const Index& values) { return beside(x, values, values.size()); }

/// The sum of term(i) over a shape.
double over(const Index& shape, const std::function<double(const Index&)>& term) {
  return total(Array(shape, term).values);
}

double nth_smallest(std::vector<double> line, int64_t n) {
  std::ranges::sort(line);
  return line[n];
}

std::vector<OpCase> arrangements() {
  const Index same{3, 5, 6};
  return {
      on_one(
          "subscripts", [](auto& x) { return x[0][-2][{1, 9, 2}]; }, {2, 6},
          [](auto& x, auto& i) { return x[0]({1, 1 + 2 * i[0], i[1]}); }),
      on_one(
          "flip", [](auto& x) { return flip(x[0], {0, -1}); }, same,
          [](auto& x, auto& i) { return x[0]({2 - i[0], i[1], 5 - i[2]}); }),
      on_one(
          "roll", [](auto& x) { return roll(x[0], -7, 1); }, same,
          [](auto& x, auto& i) { return x[0](with(i, 1, (i[1] + 2) % 5)); }),
      on_one(
          "repeat_interleave", [](auto& x) { return repeat_interleave(x[0], 3, 1); }, {3, 15, 6},
          [](auto& x, auto& i) { return x[0](with(i, 1, i[1] / 3)); }),
      on_one(
          "repeat_each", [](auto& x) { return repeat_interleave(x[0], beside(x, {0, 2, 0, 3, 0}), 1); }, same,
          [](auto& x, auto& i) { return x[0](with(i, 1, i[1] < 2 ? 1 : 3)); }),
      on_one(
          "tril", [](auto& x) { return tril(x[0], -1); }, same,
          [](auto& x, auto& i) { return i[2] < i[1] ? x[0](i) : 0; }),
      on_one(
          "triu", [](auto& x) { return triu(x[0], 2); }, same,
          [](auto& x, auto& i) { return i[2] >= i[1] + 2 ? x[0](i) : 0; }),
      on_one(
          "floor", [](auto& x) { return floor(x[0]); }, same, [](auto& x, auto& i) { return std::floor(x[0](i)); }),
      on_one(
          "round", [](auto& x) { return round(x[0]); }, same, [](auto& x, auto& i) { return std::nearbyint(x[0](i)); }),
      by_element(
          "cumsum", {{{2, 37, 3}}}, [](auto& x) { return cumsum(x[0], 1); }, {2, 37, 3},
          [](auto& x, auto& i) { return over({i[1] + 1}, [&](auto& j) { return x[0](with(i, 1, j[0])); }); }),
      on_one(
          "sort", [](auto& x) { return sort(x[0], {.dim = 1}).values; }, same,
          [](auto& x, auto& i) { return nth_smallest(x[0].line(i, 1), i[1]); }),
      on_one(
          "argsort", [](auto& x) { return gather(x[0], 2, argsort(x[0], {.descending = true})); }, same,
          [](auto& x, auto& i) { return nth_smallest(x[0].line(i, 2), 5 - i[2]); }),
      by_element(
          "max_pool2d", {{{2, 2, 5, 6}}}, [](auto& x) { return max_pool2d(x[0], 3, {.stride = 2, .padding = 1}); },
          {2, 2, 3, 3},
          [](auto& x, auto& i) {
            return std::ranges::max(Array({3, 3}, [&](const Index& at) {
                                      const int64_t row = 2 * i[2] + at[0] - 1, column = 2 * i[3] + at[1] - 1;
                                      return row < 0 || row > 4 || column < 0 ? -kInf : x[0]({i[0], i[1], row, column});
                                    }).values);
          }),
      by_element(
          "bincount", {{{4}}},
          [](auto& x) { return bincount(beside(x, {2, 0, 2, 2}), {.weights = x[0], .minlength = 4}); }, {4},
          [](auto& x, auto& i) { return i[0] == 0   ? x[0]({1})
                                        : i[0] == 2 ? total(x[0].values) - x[0]({1})
                                                    : 0; }),
  };
}

/// Ops on whole numbers pass no gradient, so each picks from an input the positions that it should give.
OpCase picking(const std::string& name, Op op, const Index& positions) {
  return by_element(
      name, {{{9}}}, [op](const Tensors& x) { return index_select(x[0], 0, flatten(op(x))); }, {std::ssize(positions)},
      [positions](auto& x, auto& i) { return x[0]({positions[i[0]]}); });
}

std::vector<OpCase> whole_numbers() {
  return {
      picking("nonzero", [](auto& x) { return nonzero(beside(x, {0, 7, 0, -1, 0, 2}, {2, 3})); }, {0, 1, 1, 0, 1, 2}),
      picking("unique",
              [](auto& x) {
                const auto [values, inverse, counts] = unique(beside(x, {5, 2, 5, 8, 5, 2}, {2, 3}));
                return cat({values, flatten(inverse), counts});
              },
              {2, 5, 8, 1, 0, 1, 2, 1, 0, 2, 3, 1}),
      picking("one_hot", [](auto& x) { return one_hot(beside(x, {2, 0}), 3); }, {0, 0, 1, 1, 0, 0}),
      picking("floor_divide", [](auto& x) { return floor_divide(beside(x, {-7, -6, 0, 7}), 3) + 3; }, {0, 1, 3, 5}),
      picking("remainder", [](auto& x) { return remainder(beside(x, {-7, -6, 7}), beside(x, {3, 3, -3})) + 2; },
              {4, 2, 0}),
      picking("randperm", [](auto& x) { return sort(randperm(4, {DType::i64, x[0].device()})).values; }, {0, 1, 2, 3}),
      picking("multinomial",
              [](auto& x) { return multinomial(to(beside(x, {0, 0, 3, 0}), x[0].dtype()), 2, {.replacement = true}); },
              {2, 2}),
  };
}

/// Places below 4, with repeats. A list's depend on the position along dim 1 alone.
int64_t place_for(const Index& i, bool is_list) { return (i[1] * i[1] + (is_list ? 0 : i[0] + 2 * i[2])) % 4; }

/// Sends x[1] [2, 7, 3] into x[0] [3, 5, 3]. `combine` is given x[0]'s element, and then those that it receives.
OpCase scattered(const std::string& name, bool is_list, const std::function<Tensor(const Tensors&, const Tensor&)>& op,
                 const std::function<double(std::vector<double>)>& combine) {
  const auto with_index = [=](const Tensors& x) {
    const Array places(is_list ? Index{1, 7, 1} : Index{2, 7, 3},
                       [&](const Index& i) { return static_cast<double>(place_for(i, is_list)); });
    return op(x, expand(to(tensor(places.values, places.shape), {DType::i64, x[0].device()}), {2, 7, 3}));
  };
  return by_element(name + (is_list ? "_by_list" : ""), {{{3, 5, 3}}, {{2, 7, 3}}}, with_index, {3, 5, 3},
                    [=](const Arrays& x, const Index& i) {
                      std::vector<double> met{x[0](i)};
                      for (int64_t j = 0; j < 7 && i[0] < 2; ++j) {
                        if (place_for(with(i, 1, j), is_list) == i[1]) met.push_back(x[1](with(i, 1, j)));
                      }
                      return combine(met);
                    });
}

std::vector<OpCase> scatters() {
  std::vector<OpCase> cases;
  for (const bool is_list : {false, true}) {
    cases.push_back(scattered(
        "scatter", is_list, [](auto& x, auto& index) { return scatter(x[0], 1, index, x[1]); },
        [](const std::vector<double>& met) { return met.back(); }));
    for (int kind = 0; kind < 8; ++kind) {
      const auto how = static_cast<Aggregation>(kind / 2);
      const bool include_self = kind % 2 == 1;
      cases.push_back(scattered(
          printed(std::array{"sum", "mean", "max", "min"}[kind / 2], include_self ? "_with_self" : ""), is_list,
          [=](auto& x, auto& index) {
            return scatter_reduce(x[0], -2, index, x[1], how, {.include_self = include_self});
          },
          [=](std::vector<double> met) {
            if (!include_self && met.size() > 1) met.erase(met.begin());
            return std::array{total(met), total(met) / static_cast<double>(met.size()), std::ranges::max(met),
                              std::ranges::min(met)}[kind / 2];
          }));
    }
  }
  return cases;
}

std::vector<OpCase> contractions() {
  return {
      by_element(
          "triangle", {{{2, 3, 5, 2}}, {{2, 4, 5, 2}}}, [](auto& x) { return einsum("bikc,bjkc->bijc", x); },
          {2, 3, 4, 2},
          [](auto& x, auto& i) {
            return over({5}, [&](auto& k) { return x[0]({i[0], i[1], k[0], i[3]}) * x[1]({i[0], i[2], k[0], i[3]}); });
          }),
      by_element(
          "broadcast_and_implicit", {{{2, 1, 3, 4}}, {{5, 4, 2}}}, [](auto& x) { return einsum("...zk, ...ka", x); },
          {2, 5, 2, 3},
          [](auto& x, auto& i) {
            return over({4}, [&](auto& k) { return x[0]({i[0], 0, i[3], k[0]}) * x[1]({i[1], k[0], i[2]}); });
          }),
      by_element(
          "diagonals", {{{3, 2, 4, 3, 2, 3}}}, [](auto& x) { return einsum("ijkiji->ki", x); }, {4, 3},
          [](auto& x, auto& i) {
            return over({2}, [&](auto& j) { return x[0]({i[1], j[0], i[0], i[1], j[0], i[1]}); });
          }),
      by_element(
          "three_operands", {{{3, 2}}, {{4}}, {{4, 3, 5}}}, [](auto& x) { return einsum("iu,j,jio->o", x); }, {5},
          [](auto& x, auto& o) {
            return over({3, 2, 4},
                        [&](auto& i) { return x[0]({i[0], i[1]}) * x[1]({i[2]}) * x[2]({i[2], i[0], o[0]}); });
          }),
  };
}

double surprise(const Array& logits, const Index& i) { return -std::log(softmax_of(logits.line(i, 1))[i[1]]); }

std::vector<OpCase> losses() {
  const Input scores{{3, 5}}, shares{{3, 5}, 0.05, 0.4};
  return {
      by_element(
          "label_smoothing", {scores},
          [](auto& x) {
            return to(cross_entropy(x[0], beside(x, {4, -100, 1}), {.label_smoothing = 0.25}), x[0].dtype());
          },
          {},
          [](auto& x, auto& /*i*/) {
            return over({2, 5}, [&](auto& i) {
              return ((i[1] == 4 - 3 * i[0] ? 0.75 : 0) + 0.05) * surprise(x[0], {2 * i[0], i[1]}) / 2;
            });
          }),
      by_element(
          "soft_targets", {scores, shares},
          [](auto& x) { return to(cross_entropy(x[0], x[1], {.label_smoothing = 0.5}), x[0].dtype()); }, {},
          [](auto& x, auto& /*i*/) {
            return over({3, 5}, [&](auto& i) { return (x[1](i) / 2 + 0.1) * surprise(x[0], i) / 3; });
          }),
      by_element(
          "kl_div", {scores, shares}, [](auto& x) { return kl_div(x[0], x[1], {.reduction = Reduction::none}); },
          {3, 5}, [](auto& x, auto& i) { return x[1](i) * (std::log(x[1](i)) - x[0](i)); }),
      by_element(
          "kl_div_of_logarithms", {scores, scores}, [](auto& x) { return kl_div(x[0], x[1], {.log_target = true}); },
          {},
          [](auto& x, auto& /*i*/) {
            return over({3, 5}, [&](auto& i) { return std::exp(x[1](i)) * (x[1](i) - x[0](i)) / 15; });
          }),
  };
}

const bool kRegistered = register_cases("Arrangements", arrangements) &&
                         register_cases("WholeNumbers", whole_numbers) && register_cases("Scatters", scatters) &&
                         register_cases("Einsum", contractions) && register_cases("Distributions", losses);

LACUNA_DEVICE_SUITE(Arranging);

TEST_P(Arranging, BracesAndSubscripts) {
  const Tensor x = tensor({{1.0F, 2.0F}, {3.0F, 4.0F}, {5.0F, 6.0F}}, device());
  x[0] = x[-1];
  x[{1, 3}] *= 10;
  EXPECT_CLOSE(x, {5, 6, 30, 40, 50, 60});
  EXPECT_EQ(tensor({{{1}, {2}}}).shape(), Shape(1, 2, 1));
  EXPECT_EQ(tensor({{{{true, false}}}}).shape(), Shape(1, 1, 1, 2));
  EXPECT_REFUSED(tensor({{1, 2}, {3}}), "differ in length");
  EXPECT_REFUSED(x[3], "index 3", "arrangement_cases_test.cc");
  EXPECT_CLOSE(linspace(1, -1, 5, device()), {1, 0.5, 0, -0.5, -1});
  EXPECT_CLOSE(linspace(3, 7, 1), std::vector{3.0});
}

TEST_P(Arranging, WholeNumbersDivideExactly) {
  Index values{0, 1, -1, 2, 3, -3, INT64_MAX, INT64_MAX - 1, INT64_MIN + 1, (1LL << 53) + 1, -(1LL << 62) - 1};
  for (const int64_t bits : randint(0, INT64_MAX, {62}).to_vector<int64_t>())
    values.push_back((bits >> (values.size() - 11)) * (bits % 2 == 0 ? 1 : -1) | 1);
  const Index divisors(values.begin() + 1, values.end());
  values.push_back(INT64_MIN);
  const Tensor a = unsqueeze(indices(values), 1), b = indices(divisors);
  const Index quotients = floor_divide(a, b).to_vector<int64_t>(), rests = remainder(a, b).to_vector<int64_t>();
  for (std::size_t i = 0; i < rests.size(); ++i) {
    const int64_t x = values[i / divisors.size()], y = divisors[i % divisors.size()];
    if (x == INT64_MIN && y == -1) continue;
    const bool is_lowered = x % y != 0 && (x < 0) != (y < 0);
    ASSERT_EQ(std::pair(quotients[i], rests[i]), std::pair(x / y - is_lowered, x % y + (is_lowered ? y : 0)))
        << x << " / " << y;
  }
  EXPECT_REFUSED(remainder(b, b * 0), "holds a 0");
  EXPECT_REFUSED(floor_divide(b, 0.5), "0.5");
  EXPECT_REFUSED(floor_divide(constant({1}), 2), "whole numbers");
}

TEST_P(Arranging, DrawsFollowTheirWeights) {
  constexpr int64_t kDraws = 20000;
  const auto expect_shares = [](const Tensor& draws, const std::vector<double>& shares) {
    const std::vector<double> counts = bincount(flatten(draws), {.minlength = std::ssize(shares)}).to_vector<double>();
    for (std::size_t i = 0; i < shares.size(); ++i) EXPECT_NEAR(counts[i] / kDraws, shares[i], shares[i] / 12) << i;
  };
  const Tensor weights = constant({0, 1, 3, 0, 4, 0});
  expect_shares(multinomial(weights, kDraws, {.replacement = true}), {0, 0.125, 0.375, 0, 0.5, 0});
  const Tensor orders = multinomial(expand(weights, {kDraws, 6}), 3);
  expect_shares(select(orders, 1, 0), {0, 0.125, 0.375, 0, 0.5, 0});
  EXPECT_TRUE(all(eq(sort(orders).values, indices({1, 2, 4}))).item<bool>());
  EXPECT_REFUSED(multinomial(weights, 4), "at least 4");
  EXPECT_REFUSED(multinomial(-weights, 1), "not negative");

  Generator here(1), there(1);
  const Tensor order = randperm(kDraws, here, {DType::i64, device()});
  EXPECT_TRUE(equal(to(order, Device::cpu()), randperm(kDraws, there)));
  EXPECT_NEAR(sum(order[{1, kDraws}] > order[{0, -1}]).item<double>() / kDraws, 0.5, 0.01);
}

TEST_P(Arranging, TiesAndEmptyInputs) {
  const Tensor x = learnable({2, 9}), source = learnable({2, 2, 1});
  backward(sum(scatter_reduce(x, 0, indices({0, 0, 0}), source, Aggregation::max) * 3));
  EXPECT_CLOSE(cat({x.grad(), source.grad()}), {1, 3, 1, 1, 0});
  const Tensor whole = indices({INT64_MIN + 1, 4});
  EXPECT_TRUE(
      equal(scatter_reduce(whole * 0, 0, indices({0, 1}), whole, Aggregation::max, {.include_self = false}), whole));
  EXPECT_CLOSE(round(constant({-2.5, -0.5, 0.5, 1.5, 2.5, 8388607.5})), {-2, 0, 0, 2, 2, 8388608}, 0);
  EXPECT_TRUE(equal(cumsum(indices({1, 0, 1}) > 0, 0), indices({1, 1, 2})));
  EXPECT_CLOSE(cumsum(full({1000000}, 0.1, device()), 0)[-1], {100000}, 1e-6);
  EXPECT_CLOSE(cross_entropy(constant({0, -kInf, 0}), constant({1, 0, 0})), std::vector{std::log(2)});
  EXPECT_CLOSE(kl_div(constant({-1, -kInf}), constant({1, 0})), std::vector{0.5});

  const Tensor none = indices({}), nothing = zeros({0}, device());
  for (const Tensor& out :
       {unique(none).counts, bincount(none), cumsum(none, 0), roll(none, 1, 0), flip(none, 0), randperm(0),
        repeat_interleave(none, none, 0), einsum("i,j", {nothing, x}), scatter(none, 0, none, none)})
    EXPECT_EQ(out.numel(), 0);
  EXPECT_EQ(nonzero(zeros({2, 0, 3}, device())).shape(), Shape(0, 3));
  EXPECT_CLOSE(scatter_reduce(x, 0, none, nothing, Aggregation::min, {.include_self = false}), {2, 9});
}

TEST(Arguments, OfArrangingOpsAreChecked) {
  const Tensor x = ones({2, 3}), index = tensor({{0, 3}, {1, 1}});
  EXPECT_REFUSED(scatter(x, 1, index, ones({2, 2})), "scatter", "index 3");
  EXPECT_REFUSED(scatter_reduce(x, 1, index, x, Aggregation::max), "[2, 2]", "[2, 3]");
  EXPECT_REFUSED(one_hot(index, 3), "one_hot", "index 3");
  EXPECT_REFUSED(bincount(tensor({1, -1})), "index -1");
  EXPECT_REFUSED(repeat_interleave(x, tensor({1, -1}), 0), "negative");
  EXPECT_REFUSED(flip(x, {1, -1}), "twice");
  EXPECT_REFUSED(tril(x[0]), "[3]");
  EXPECT_REFUSED(max_pool2d(ones({1, 1, 2, 2}), 3), "does not fit");
  EXPECT_REFUSED(cross_entropy(x, x * 2), "from 0 to 1");
  EXPECT_REFUSED(kl_div(x, -x), "from 0 to 1");
  for (const auto& [equation, complaint] : {std::pair{"ij,jk", "sizes 3 and 2"},
                                            {"ij", "2 operands"},
                                            {"i,ij", "[2, 3]"},
                                            {"ij,ij->k", "no operand"},
                                            {"ij,ij->ii", "twice"},
                                            {"i1,ij", "only letters"},
                                            {"ii,ij", "sizes 2 and 3"},
                                            {"ijk...,ij", "[2, 3]"}}) {
    const std::string text = equation, part = complaint;
    EXPECT_REFUSED(einsum(text, {x, x}), part);
  }
}

}  // namespace
}  // namespace lacuna::test
