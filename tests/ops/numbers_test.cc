// Numbers that a plain formula gets wrong: long sums, results near the ends of a dtype's range, scalars and limits.

#include <cmath>
#include <numbers>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(Numbers);

constexpr int64_t kLong = 1 << 20;

/// Each element within a share of its own size, however small that is.
testing::AssertionResult is_near(const Tensor& actual, const std::vector<double>& expected, double share = 3e-5) {
  const std::vector<double> values = actual.to_vector<double>();
  if (values.size() != expected.size()) return testing::AssertionFailure() << values.size() << " elements";
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!(std::abs(values[i] - expected[i]) <= share * std::abs(expected[i])))
      return testing::AssertionFailure() << "element " << i << " is " << values[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

#define EXPECT_NEARLY(...) EXPECT_TRUE(is_near(__VA_ARGS__))

Tensor extremes(const Tensor& x) { return stack({amin(x), amax(x)}); }

/// size, -size, size and so on.
Tensor alternating(int64_t count, double size, TensorOptions options) {
  return flatten(expand(to(tensor({size, -size}), options), {count / 2, 2}));
}

TEST(NumbersOnTheCpu, FunctionsAreExactWhereTheirValueIsWhole) {
  for (const DType dtype : {DType::f32, DType::f64}) {
    const Tensor zero = zeros({20}, dtype), one = zero + 1, bases = to(arange(-12, 13), dtype);
    for (const Tensor& found : {cos(zero), -cos(one * std::numbers::pi), sin(one * (std::numbers::pi / 2)), exp(zero),
                                log(one) + 1, log1p(zero) + 1, expm1(zero) + 1, pow(one * 81, 0.25) / 3})
      EXPECT_TRUE(equal(found, one)) << found;
    Tensor power = ones_like(bases);
    for (int exponent = 0; exponent <= 6; ++exponent, power = power * bases) {
      EXPECT_TRUE(equal(pow(bases, exponent), power)) << exponent;
      EXPECT_TRUE(equal(pow(bases, full_like(bases, exponent)), power)) << exponent;
    }
  }
}

TEST_P(Numbers, ConstantRowsAreCentredExactly) {
  for (const DType dtype : kFloats) {
    for (const int64_t width : {7, 768, 5001}) {
      SCOPED_TRACE(printed(dtype, ", width ", width));
      const Tensor x = full({3, width}, 1234.7, {dtype, device()});
      EXPECT_NEARLY(extremes(layer_norm(x)), {0, 0});
      EXPECT_NEARLY(var(x, 1), {0, 0, 0});
      if (dtype != DType::f64) {
        EXPECT_TRUE(equal(mean(x, 1), select(x, 1, 0)));
      }
    }
  }
}

TEST_P(Numbers, ASmallSpreadSurvivesALargeMean) {
  const Tensor exact = (0x1p23 + randint(0, 4, {2, 1000}, DType::f64)).requires_grad(true), seed = randn_like(exact);
  const Tensor x = detach(to(exact, {DType::f32, device()})).requires_grad(true);
  EXPECT_CLOSE(layer_norm(x), layer_norm(exact));
  EXPECT_CLOSE(var(x, 1), var(exact, 1));
  for (const bool is_recorded : {false, true}) {
    EXPECT_CLOSE(grad(layer_norm(x), {x}, {.seed = to(seed, x.options()), .create_graph = is_recorded})[0],
                 grad(layer_norm(exact), {exact}, {.seed = seed})[0]);
  }
}

TEST_P(Numbers, LongRowsDoNotDrift) {
  const Tensor x = full({kLong}, 0.1, device()).requires_grad(true);
  EXPECT_NEARLY(sum(x), {0.1 * kLong});
  EXPECT_NEARLY(extremes(rms_norm(x, {.eps = 0})), {1, 1});
  EXPECT_NEARLY(extremes(layer_norm(alternating(kLong, 0.1, device()), {.eps = 0})), {-1, 1});

  // One score stands out, so that the other terms are not powers of two.
  const Tensor scores = pad(zeros({kLong - 1}, device()), {0, 1}, 1).requires_grad(true);
  const double total = kLong - 1 + std::numbers::e;
  const CsrTensor sparse(to(patterns::full(1, kLong), device()), scores);
  for (const Tensor& weights : {softmax(scores), softmax(sparse).values()}) {
    EXPECT_NEARLY(extremes(weights), {1 / total, std::numbers::e / total});
    EXPECT_LT(amax(abs(grad(weights, {scores}, {.seed = detach(x)})[0])).item<double>(),
              3e-5 * 0.1 * std::numbers::e / total);
  }
}

TEST_P(Numbers, ManyTermsSentToOnePlaceDoNotDrift) {
  const Tensor terms = full({kLong, 1}, 0.1, device()), index = zeros({kLong}, {DType::i64, device()});
  const Tensor table = zeros({1, 1}, device()).requires_grad(true);
  EXPECT_NEARLY(index_add(table, 0, index, terms), {0.1 * kLong});
  EXPECT_NEARLY(scatter_add(table, 0, unsqueeze(index, 1), terms), {0.1 * kLong});
  EXPECT_NEARLY(scaled_index_add(table, index, terms), {0.1 * kLong});
  for (const Tensor& picked : {embedding(index, table), index_select_cat({table}, {index})})
    EXPECT_NEARLY(grad(picked, {table}, {.seed = reshape(terms, picked.shape())})[0], {0.1 * kLong});
}

/// An index for so many places, of which place 3 gets most terms, and place 7 a seventh.
Tensor lopsided_index(int64_t count, int64_t places, Device device) {
  const Tensor steps = arange(count, {DType::i64, device});
  return where(eq(remainder(steps, 7), 0), 7, where(eq(remainder(steps, 7), 1), remainder(steps, places), 3));
}

TEST_P(Numbers, APlaceWithMostOfTheTermsDoesNotDrift) {
  constexpr int64_t kPlaces = 4000;
  const bool was_deterministic = is_deterministic();
  for (const auto& [count, width] : {std::pair<int64_t, int64_t>{kLong + 5, 1}, {kLong / 8, 3}, {kLong / 16, 32}}) {
    const Tensor index = lopsided_index(count, kPlaces, device()), factors = arange(1, width + 1, 1, device());
    const Tensor terms = full({count, 1}, 0.1, device()) * factors, each = expand(unsqueeze(index, 1), terms.shape());
    const Tensor table = zeros({kPlaces, width}, device()).requires_grad(true), start = detach(table) + 5;
    const Tensor hits = unsqueeze(to(bincount(index, {.minlength = kPlaces}), DType::f64), 1);
    const std::vector<double> sums = (hits * to(terms[0], DType::f64)).to_vector<double>(),
                              totals = (hits * to(terms[0], DType::f64) + 5).to_vector<double>();
    for (const bool is_ordered : {false, true}) {
      if (is_ordered && device().is_cpu()) continue;
      SCOPED_TRACE(printed("width ", width, ", deterministic ", is_ordered));
      set_deterministic(is_ordered);
      EXPECT_NEARLY(index_add(start, 0, index, terms), totals, 1e-5);
      EXPECT_NEARLY(transpose(index_add(transpose(start, 0, 1), 1, index, transpose(terms, 0, 1)), 0, 1), totals, 1e-5);
      EXPECT_NEARLY(scatter_add(start, 0, each, terms), totals, 1e-5);
      EXPECT_NEARLY(scatter_reduce(start, 0, each, terms, Aggregation::sum), totals, 1e-5);
      EXPECT_NEARLY(scaled_index_add(start, index, terms), totals, 1e-5);
      for (const Tensor& picked : {embedding(index, table), gather(table, 0, each), index_select_cat({table}, {index})})
        EXPECT_NEARLY(grad(picked, {table}, {.seed = reshape(terms, picked.shape())})[0], sums, 1e-5);
    }
  }
  set_deterministic(was_deterministic);
}

TEST_P(Numbers, ACapturedStepFindsThePlaceWithMostOfTheTermsAnew) {
  constexpr int64_t kCount = 1 << 16;
  const Tensor index = zeros({kCount}, {DType::i64, device()}), terms = full({kCount}, 0.1, device());
  CapturedStep step(device(), [&] { return index_add(zeros({1000}, device()), 0, index, terms); });
  for (int place = 0; place < 5; ++place) {
    fill_(index, place);
    const Tensor sums = step();
    EXPECT_NEARLY(stack({sums[place], sum(sums)}), {0.1 * kCount, 0.1 * kCount}, 1e-6);
  }
}

TEST_P(Numbers, ALongSparseRowDoesNotDrift) {
  constexpr int64_t kEntries = kLong / 4;
  const CsrTensor row(to(patterns::full(1, kEntries), device()), ones({kEntries}, device()));
  const Tensor x = full({kEntries, 1}, 0.1, device());
  EXPECT_NEARLY(spmm(row, x), {0.1 * kEntries});
  if (device().is_cuda()) return;
  for (const ProductKernel kernel : {ProductKernel::rows, ProductKernel::tiles})
    EXPECT_NEARLY(spmm(row, x, {kernel}), {0.1 * kEntries}, 1e-4) << kernel;
}

TEST_P(Numbers, NoReductionOverflowsOnTheWayToAnAnswerThatFits) {
  for (const auto& [dtype, size] : {std::pair{DType::f32, 1e19}, {DType::f64, 1e154}}) {
    const Tensor x = alternating(100, size, {dtype, device()}), square = full_like(x, size * size);
    EXPECT_NEARLY(var(x), {size * size / 0.99});
    EXPECT_NEARLY(mse_loss(x, zeros_like(x)), {size * size});
    EXPECT_NEARLY(mean(square), {size * size});
    EXPECT_NEARLY(binary_cross_entropy_with_logits(square, zeros_like(x)), {size * size});
    EXPECT_NEARLY(cross_entropy(stack({zeros_like(x), square}, 1), zeros({100}, {DType::i64, device()})),
                  {size * size});
    EXPECT_NEARLY(extremes(layer_norm(x)), {-1, 1});
    EXPECT_NEARLY(extremes(rms_norm(alternating(100, 1 / size / size, x.options()), {.eps = 0})), {-1, 1});
    if (device().is_cpu()) {
      EXPECT_NEARLY(sum(stack({square, square, -square}), 0), square.to_vector<double>());
    }

    const Tensor weight = zeros_like(x).requires_grad(true);
    backward(weight, {.seed = x});
    EXPECT_NEARLY(nn::clip_grad_norm_({{"weight", weight}}, 1), {10 * size});
    EXPECT_NEARLY(extremes(weight.grad()), {-0.1, 0.1});
  }
}

TEST_P(Numbers, AdamWTakesGradientsWhoseSquaresOverflow) {
  for (const auto& [dtype, large] : {std::pair{DType::f32, 1e20}, {DType::f32, 3e38}, {DType::f64, 1e300}}) {
    for (const int64_t place : {0, 200, 999}) {
      const Tensor weight = ones({1000}, {dtype, device()}).requires_grad(true);
      nn::AdamW optimizer({{"weight", weight}}, {.learning_rate = 0.1, .weight_decay = 0});
      for (const double gradient : {large, 1.0}) {
        optimizer.zero_grad();
        backward(weight, {.seed = pad(full({1}, gradient, weight.options()), {place, 999 - place}, 1)});
        optimizer.step();
      }
      EXPECT_NEARLY(select(weight, 0, place), {0.832994}, 1e-5);
      EXPECT_NEARLY(mean(weight), {0.8 + 0.032994 / 1000}, 1e-5);
    }
  }
}

TEST_P(Numbers, AdamWDoesNotDependOnTheScaleOfTheGradients) {
  const auto trained = [](double scale) {
    Generator generator(1);
    const Tensor weight = ones({300}, device()).requires_grad(true);
    nn::AdamW optimizer({{"weight", weight}}, {.learning_rate = 0.1, .beta2 = 0.5});
    for (int step = 0; step < 12; ++step) {
      optimizer.zero_grad();
      backward(weight, {.seed = randn({300}, generator, device()) * std::ldexp(scale, -step)});
      optimizer.step();
      optimizer.load(optimizer.state());
    }
    return weight;
  };
  EXPECT_CLOSE(trained(0x1p68), trained(0x1p30));
}

TEST_P(Numbers, RulesFor16BitsComputeInFloat32) {
  for (const bool is_recorded : {false, true}) {
    const auto gradient = [&](const Tensor& out, const Tensor& x, double seed) {
      return grad(out, {x}, {.seed = full_like(out, seed), .create_graph = is_recorded})[0];
    };
    const Tensor b = learnable({0x1p-9}, {1}, DType::f16);
    EXPECT_NEARLY(gradient(1 / b, b, 0x1p-10), {-256});
    EXPECT_NEARLY(gradient(ones_like(b) / b, b, 0x1p-10), {-256});
    EXPECT_NEARLY(gradient(pow(b, -1), b, 0x1p-10), {-256});

    // Each term of these sums is too large for f16.
    const Tensor terms = constant({1024, -1023}, {2, 1, 1}, DType::f16), w = learnable({1}, {1, 1, 1}, DType::f16);
    EXPECT_NEARLY(gradient(w * terms, w, 128), {128});
    EXPECT_NEARLY(gradient(matmul(w, terms), w, 128), {128});
    EXPECT_NEARLY(gradient(matmul(terms, w), w, 128), {128});
    const Tensor master = learnable({1}, {1, 1});
    EXPECT_NEARLY(gradient(linear(abs(terms), master), master, 128), {2047 * 128});
  }
}

TEST_P(Numbers, ARangeTakesFractions) {
  const TensorOptions floats(DType::f32, device());
  EXPECT_NEARLY(arange(0.0, 3.0, 1.5, floats), {0, 1.5});
  EXPECT_NEARLY(arange(1, 0, -0.25, floats), {1, 0.75, 0.5, 0.25});
  EXPECT_NEARLY(arange(1, 1.3, 0.1, floats), {1, 1.1, 1.2});
  EXPECT_NEARLY(arange(2.5, floats), {0, 1, 2});
  EXPECT_EQ(arange(0.5, 0.25, 1, floats).numel(), 0);
  for (const Tensor& range : {arange(3.0), arange(0.0, 3.0), arange(0, 3, 1.0)})
    EXPECT_TRUE(equal(range, tensor({0.0F, 1.0F, 2.0F})));
  EXPECT_TRUE(equal(arange(0.0, 1.0, 0.25), tensor({0.0F, 0.25F, 0.5F, 0.75F})));
  EXPECT_TRUE(equal(arange(3.0, DType::i64), arange(3)));
  EXPECT_REFUSED(arange(0.0, 3.0, 1.5, DType::i64), "arange", "floating-point dtype");
  EXPECT_REFUSED(arange((int64_t{1} << 53) + 1, 0x1p53 + 4, 1, DType::i64), "arange", "all integers");
  EXPECT_REFUSED(arange(0, kInf, 1, floats), "arange", "too long");
}

TEST_P(Numbers, AScalarStaysExactOrIsRefused) {
  constexpr int64_t kLargest = (int64_t{1} << 53) - 1;
  const Tensor whole = indices({0}), half = constant({1}, {1}, DType::f16), everywhere = half > 0;
  EXPECT_THAT(pad(whole, {0, 1}, kLargest).to_vector<int64_t>(), testing::ElementsAre(0, kLargest));
  const auto rounded = static_cast<double>(kLargest + 2);
  EXPECT_REFUSED(pad(whole, {0, 1}, rounded), "pad", "2^53");
  EXPECT_REFUSED(whole + rounded, "2^53");
  EXPECT_REFUSED(eq(whole, rounded), "2^53");
  EXPECT_REFUSED(fill_(whole, rounded), "2^53");
  EXPECT_REFUSED(clamp(to(whole, DType::u8), 300, 400), "clamp", "300");
  EXPECT_REFUSED(tensor(std::vector{~std::uint64_t{0}}), "18446744073709551615");

  EXPECT_REFUSED(masked_fill(half, everywhere, -1e9), "masked_fill", "too large for f16");
  EXPECT_REFUSED(where(everywhere, half, 1e9), "too large for f16");
  EXPECT_REFUSED(pad(half, {1, 0}, 65520), "too large for f16");
  EXPECT_REFUSED(full({1}, 1e39, device()), "too large for f32");
  EXPECT_NEARLY(masked_fill(half, everywhere, -65504), {-65504});
  EXPECT_CLOSE(masked_fill(half, everywhere, -kInf), {-kInf});

  const TensorOptions brain(DType::bf16, device());
  EXPECT_REFUSED(randint(0, 1000, {4}, brain), "randint", "bf16");
  EXPECT_REFUSED(arange(1000, brain), "arange", "bf16");
  EXPECT_REFUSED(arange(300, {DType::u8, device()}), "arange", "299");
  EXPECT_NEARLY(extremes(randint(0, 257, {20000}, brain)), {0, 256});
  EXPECT_NEARLY(arange(0, 1025, 512, brain), {0, 512, 1024});
}

TEST_P(Numbers, BinaryLossesTakeTheirLimits) {
  constexpr LossOptions kSum{.reduction = Reduction::sum};
  for (const DType dtype : kFloats) {
    const DetectAnomaly no_false_alarms;
    const Tensor targets = constant({0, 1, 1}, {3}, dtype);
    const Tensor p = learnable({1, 0, 1}, {3}, dtype), loss = binary_cross_entropy(p, targets, kSum);
    EXPECT_NEARLY(loss, {200});
    const Tensor slopes = grad(loss, {p})[0];
    EXPECT_NEARLY(sign(slopes), {1, -1, -1});
    EXPECT_TRUE(all(isfinite(slopes)).item<bool>());
  }
  for (const DType dtype : kFloats) {
    const Tensor logits = learnable({-kInf, kInf, 0}, {3}, dtype);
    const Tensor loss = binary_cross_entropy_with_logits(logits, constant({0, 1, 1}, {3}, dtype), kSum);
    EXPECT_CLOSE(loss, {std::numbers::ln2});
    EXPECT_NEARLY(grad(loss, {logits})[0], {0, 0, -0.5});
  }
}

TEST_P(Numbers, BinaryLossesCheckTheirRanges) {
  const Tensor good = constant({0, 1});
  EXPECT_REFUSED(binary_cross_entropy(good, constant({0, 255})).item<double>(), "binary_cross_entropy", "targets",
                 "255");
  EXPECT_REFUSED(binary_cross_entropy(constant({-2, 1}), good).item<double>(), "probabilities", "-2");
  EXPECT_REFUSED(binary_cross_entropy_with_logits(good, constant({-1, 1})).item<double>(), "with_logits", "targets",
                 "-1");
  EXPECT_NEARLY(binary_cross_entropy(good, good), {0});
}

TEST_P(Numbers, StochasticDepthKeepsItsRateAtAnyBatchSize) {
  constexpr int kRounds = 400;
  for (const auto& [p, batch] : {std::pair{0.1, 4}, {0.6, 4}, {0.3, 1}, {1.0, 2}}) {
    manual_seed(1);
    const nn::StochasticDepth residual(p);
    const Tensor x = ones({batch, 1}, device());
    Tensors rounds;
    for (int round = 0; round < kRounds; ++round)
      rounds.push_back(residual(x, [](const Tensor& part) { return part; }) - x);
    const Tensor added = stack(rounds), skips = to(eq(added, 0), DType::f32);
    // The bounds are three standard deviations. Only one sample of a round is left to chance.
    EXPECT_NEAR(mean(skips).item<double>(), p, 0.075 / batch) << p;
    EXPECT_LE(amax(abs(mean(skips, 0) - p)).item<double>(), 0.075) << p;
    EXPECT_NEARLY(amax(added), {p == 1 ? 0 : 1 / (1 - p)});
  }
}

TEST_P(Numbers, StochasticDepthKeepsTheSamplesThatItsSeedRanksFirst) {
  manual_seed(2);
  const Tensor ranked = topk(rand({10}, {DType::f64, device()}), 7).indices, x = arange(10, {DType::f32, device()});
  manual_seed(2);
  Tensor seen;
  nn::StochasticDepth(0.3)(x, [&](const Tensor& part) { return seen = part; });
  EXPECT_CLOSE(seen, ranked);
  EXPECT_EQ(default_generator().draws(), 1);
}

TEST_P(Numbers, ACapturedStepDropsSamplesAndChecksRanges) {
  const nn::StochasticDepth residual(0.4);
  const Tensor x = constant({1, 2, 3, 4}), targets = constant({0, 1, 1, 0});
  const auto step = [&] {
    const Tensor out = residual(x, [](const Tensor& part) { return part; });
    return binary_cross_entropy_with_logits(out, targets) + var(out);
  };
  manual_seed(3);
  std::vector<double> plain(8);
  for (double& loss : plain) loss = step().item<double>();
  manual_seed(3);
  CapturedStep captured(device(), step);
  for (const double loss : plain) EXPECT_NEARLY(captured(), {loss});
  fill_(targets, 2);
  EXPECT_REFUSED(captured().item<double>(), "targets", "from 0 to 1");
}

TEST_P(Numbers, TheDifferencesFromPyTorchAreThoseOfTheManual) {
  EXPECT_NEARLY(rms_norm(constant({1e-3})), {1e-3 / std::sqrt(1e-6 + 1e-5)});
  const Tensor x = learnable({0, 1, 1});
  EXPECT_NEARLY(grad(amax(x), {x})[0], {0, 0.5, 0.5});
  EXPECT_NEARLY(grad(sum(clamp(x, 0, 1)), {x})[0], {1, 1, 1});
}

}  // namespace
}  // namespace lacuna::test
