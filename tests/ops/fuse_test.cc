#include <cmath>
#include <sstream>
#include <thread>

#include "tests/support/checks.h"
#include "tests/support/random_function.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(Fuse);

using Function = std::function<Tensors()>;

/// The results, the first derivatives, and those again with the second ones.
Tensors all_derivatives(const Function& f, const Tensors& inputs) {
  Tensors found = f();
  const Tensor loss = weighed_sum(found);
  for (const Tensor& gradient : grad(loss, inputs, {.retain_graph = true})) found.push_back(gradient);
  const Tensors recorded = grad(loss, inputs, {.create_graph = true});
  found.insert(found.end(), recorded.begin(), recorded.end());
  if (const Tensor next = weighed_sum(recorded); next.requires_grad()) {
    for (const Tensor& gradient : grad(next, inputs)) found.push_back(gradient);
  }
  return found;
}

/// Only rounding may differ. That can turn a tie, or a step of 16 bits, in a rare element, so the norm is compared.
void expect_alike(const Tensors& actual, const Tensors& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) {
    ASSERT_EQ(actual[i].shape(), expected[i].shape());
    ASSERT_EQ(actual[i].dtype(), expected[i].dtype());
    const std::vector<double> ours = actual[i].to_vector<double>(), theirs = expected[i].to_vector<double>();
    double errors = 0, squares = 0;
    for (std::size_t j = 0; j < ours.size(); ++j)
      errors += std::pow(ours[j] - theirs[j], 2), squares += theirs[j] * theirs[j];
    EXPECT_LE(std::sqrt(errors), tolerance_of(actual[i].dtype()) * std::max(std::sqrt(squares), 1.0)) << "tensor " << i;
  }
}

void expect_equal_when_fused(const Function& f, const Tensors& inputs) {
  expect_alike(all_derivatives([&] { return fuse(f); }, inputs), all_derivatives(f, inputs));
}

int kernels_in(const std::function<void()>& call) {
  std::ostringstream stream;
  const PrintKernels printing(stream);
  call();
  const std::string text = stream.str();
  int count = 0;
  for (auto at = text.find("__global__"); at != std::string::npos; at = text.find("__global__", at + 1)) ++count;
  return count;
}

Tensor leaf(const Shape& shape, TensorOptions options) { return randn(shape, options).requires_grad(true); }

Tensor normalised(const Tensor& x, const Tensor& weight) {
  const Tensor wide = to(x, DType::f32);
  return to(wide * rsqrt(mean(wide * wide, -1, {.keepdim = true}) + 1e-6) * weight, x.dtype());
}

TEST_P(Fuse, RandomFunctionsEqualThePlainCall) {
  const int count = device().is_cpu() ? 400 : 40;  // Each takes a GPU a dozen compilations.
  for (int seed = 0; seed < count && !HasFailure(); ++seed) {
    SCOPED_TRACE(printed("seed ", seed));
    const RandomFunction f(seed, {kFloats.at(seed % kFloats.size()), device()});
    expect_equal_when_fused(f, f.inputs);
  }
}

TEST_P(Fuse, RandomFunctionsUnderACheckpoint) {
  for (int seed = 0; seed < (device().is_cpu() ? 60 : 6) && !HasFailure(); ++seed) {
    SCOPED_TRACE(printed("seed ", seed));
    const RandomFunction f(seed, {DType::f32, device()});
    const auto checkpointed = [](const Function& inner) {
      return checkpoint([=](const Tensors&) { return inner(); }, {});
    };
    const Tensors expected = all_derivatives(f, f.inputs);
    expect_alike(all_derivatives([&] { return checkpointed([&] { return fuse(Function(f)); }); }, f.inputs), expected);
    expect_alike(all_derivatives([&] { return fuse([&] { return checkpointed(f); }); }, f.inputs), expected);
  }
}

TEST_P(Fuse, TheOpsBetweenProductsTakeOneKernelEachWay) {
  const TensorOptions half(DType::bf16, device());
  const Tensor x = leaf({3, 70, 4, 48}, half), y = leaf(x.shape(), half), weight = leaf({48}, device());
  const Tensor angles = randn({70, 1, 48}, device()), cosines = cos(angles), sines = sin(angles);
  const auto rotated = [&](const Tensor& z) {
    const Tensor wide = to(z, DType::f32);
    return to(wide * cosines + cat({-slice(wide, -1, 24, 48), slice(wide, -1, 0, 24)}, -1) * sines, z.dtype());
  };
  const std::vector<Function> functions{
      [&] { return Tensors{silu(x) * y}; },
      [&] {
        const Tensor stream = x + y;
        return Tensors{normalised(stream, weight), stream};
      },
      [&] { return Tensors{rotated(x)}; },
      [&] { return Tensors{rotated(normalised(x, weight))}; },
      [&] { return Tensors{logsumexp(x * y, -1)}; },
  };
  for (const Function& f : functions) {
    Tensors results;
    EXPECT_EQ(kernels_in([&] { results = fuse(f); }), 1);
    EXPECT_EQ(Tape(results[0]).size(), 1);
    EXPECT_EQ(Tape(results[0])[0].name, "fuse");
    const Tensor loss = weighed_sum(results);
    EXPECT_EQ(kernels_in([&] { grad(loss, {x, y, weight}); }), 1);
    expect_equal_when_fused(f, {x, y, weight});
  }
}

TEST_P(Fuse, KeepsOnlyItsInputsAndSumsAWeightsGradientInLittleMemory) {
  const Tensor x = randn({2048, 96}, device()), weight = leaf({96}, device()), seed = randn(x.shape(), device());
  const int64_t before = memory_stats(device()).allocated, bytes = 4 * x.numel();
  reset_peak_memory(device());
  const Tensor y = fuse([&] { return tanh(normalised(gelu(x), weight)) * 3; });
  EXPECT_EQ(memory_stats(device()).allocated - before, bytes);
  const Tensor gradient = grad(y, {weight}, {.seed = seed, .retain_graph = true})[0];
  EXPECT_LT(memory_stats(device()).peak - before, bytes * 3 / 2);
  EXPECT_TRUE(equal(gradient, grad(y, {weight}, {.seed = seed})[0]));
  EXPECT_CLOSE(gradient, grad(tanh(normalised(gelu(x), weight)) * 3, {weight}, {.seed = seed})[0]);
}

TEST_P(Fuse, NormsJoinTheirNeighboursAndKeepTheirRange) {
  for (const DType dtype : kFloats) {
    const TensorOptions options(dtype, device());
    const Tensor x = randn({5, 3, 40}, options).requires_grad(true), y = randn_like(x).requires_grad(true);
    const Tensor weight = randn({40}, {dtype == DType::f64 ? dtype : DType::f32, device()}).requires_grad(true),
                 bias = randn_like(weight).requires_grad(true);
    for (const auto norm : {rms_norm, layer_norm}) {
      const Function f = [&] { return Tensors{norm(x + y, {weight, bias})}; };
      expect_equal_when_fused(f, {x, y, weight, bias});
      EXPECT_EQ(kernels_in([&] { backward(sum(fuse(f)[0])); }), 2);
      const double largest = dtype == DType::f16 ? 1e4 : dtype == DType::f64 ? 1e300 : 3e37;
      for (const Tensor& far : {x * largest, x + 1000, x * (1 / largest), full_like(x, largest)})
        EXPECT_CLOSE(fuse([&] { return norm(far, {}); }), norm(far, {}));
    }
  }
}

TEST_P(Fuse, ManyRowsAreSummedInParts) {
  const Tensor x = leaf({3, 9000, 40}, device()), scale = leaf({3, 1, 40}, device()), bias = leaf({40}, device());
  const Tensor gain = leaf({}, device());
  expect_equal_when_fused([&] { return Tensors{sin(x * scale + bias) * gain, amax(x, {0, 1})}; },
                          {x, scale, bias, gain});
}

TEST_P(Fuse, CapturedTensorsAndNumbersAreInputs) {
  Tensor x = constant({1, 2});
  double factor = 2;
  const auto f = [&] { return x * factor + 1; };
  const auto source = [&] {
    std::ostringstream stream;
    const PrintKernels printing(stream);
    fuse(f);
    return stream.str();
  };
  const std::string first = source();
  EXPECT_THAT(first, testing::HasSubstr("multiply_of<f32>"));
  x = constant({3, 4}), factor = 10;
  EXPECT_CLOSE(fuse(f), {31, 41});
  EXPECT_EQ(source(), first);
}

TEST_P(Fuse, WhatEscapesHasItsValueAndItsHistory) {
  const Tensor x = learnable({1, 2, 3});
  Tensor escaped, aside;
  int hook_calls = 0;
  const Tensor y = fuse([&] {
    escaped = x * 2;
    aside = slice(detach(x) + 1, 0, 1, 3);
    register_hook(escaped, [&](const Tensor& gradient) { return ++hook_calls, gradient * 10; });
    return sum(escaped * escaped);
  });
  EXPECT_CLOSE(grad(y, {escaped}, {.retain_graph = true})[0], {40, 80, 120});
  backward(y + sum(escaped));
  EXPECT_CLOSE(x.grad(), {100, 180, 260});
  EXPECT_EQ(hook_calls, 2);
  fill_(detach(x), 0);
  EXPECT_CLOSE(escaped, {2, 4, 6});
  EXPECT_CLOSE(aside, {3, 4});
}

TEST_P(Fuse, WritesAndReadsInsideHappenInTheirOrder) {
  const Tensor x = leaf({4, 5}, device()), matrix = leaf({5, 5}, device());
  expect_equal_when_fused(
      [&] {
        const Tensor state = ones({5}, device());
        const Tensor before = state * 2, grown = x + before, doubled = sin(grown * 2);
        state += 1;
        grown *= 3;
        const Tensor counter = state * 4, copied = counter + 0;
        counter[1] = full({}, 7, device());
        const auto top = amax(doubled).item<double>();
        const Tensor inner = fuse([&] { return tanh(matmul(grown * top, matrix)); });
        return Tensors{inner + before * state + counter * copied, doubled};
      },
      {x, matrix});
}

TEST_P(Fuse, AWalkInsideAndRandomNumbersAreAsUsual) {
  const Tensor x = leaf({6, 3}, device());
  expect_equal_when_fused(
      [&] {
        manual_seed(5);
        const Tensor slope = grad(sum(sin(x) * x), {x}, {.create_graph = true})[0];
        return Tensors{dropout(slope * 2, 0.5) + rand(x.shape(), device())};
      },
      {x});
}

TEST_P(Fuse, ErrorsAreThoseOfThePlainCall) {
  const Tensor x = constant({1, 2, 3});
  Tensor escaped;
  EXPECT_REFUSED(fuse([&] { return (escaped = x * 2) + constant({1, 2}); }), "add", "[3]", "[2]");
  fill_(x, 0);
  EXPECT_CLOSE(escaped, {2, 4, 6});
  EXPECT_REFUSED(fuse([&] { return take(x, {indices({0, 1}) * 3}) + 1; }).to_vector<float>(), "take", "index 3");
  EXPECT_REFUSED(fuse(std::function<Tensor()>()), "the function is empty");
  EXPECT_FALSE(fuse([] { return Tensor(); }).defined());
  const DetectAnomaly detecting;
  EXPECT_REFUSED(fuse([&] { return exp(log(x)); }), "log");
}

TEST_P(Fuse, ChangingAnInputBeforeTheWalkIsAnError) {
  const Tensor x = learnable({1, 2}), shift = constant({3, 4});
  const Tensor y = fuse([&] { return sin(x + shift); });
  shift += 1;
  EXPECT_REFUSED(backward(sum(y)), "changed in place");
  EXPECT_FALSE(x.grad().defined());
}

TEST_P(Fuse, AHookMayUpdateAParameterOnceItsGradientIsComplete) {
  const Tensor x = learnable({1, 2}), weight = learnable({3, 4});
  register_hook(weight, [&](const Tensor& gradient) {
    fill_(weight, 0);
    return gradient;
  });
  backward(sum(fuse([&] { return pow(weight + 1, 2) * (x + 1); })));
  EXPECT_CLOSE(x.grad(), {16, 25});
  EXPECT_CLOSE(weight.grad(), {16, 30});
}

TEST_P(Fuse, LongAndWideFunctionsAreCutIntoKernels) {
  const Tensor x = leaf({3, 16}, {DType::f64, device()});
  const auto repeated = [&](int count, const std::function<Tensor(const Tensor&)>& step) {
    return [=] {
      Tensor y = x;
      for (int i = 0; i < count; ++i) y = step(y);
      return Tensors{y};
    };
  };
  expect_equal_when_fused(repeated(100, [](const Tensor& y) { return y * 0.99 + 0.01 * y; }), {x});
  expect_equal_when_fused(repeated(6, [](const Tensor& y) { return y - roll(y, 1, 1) * 0.5; }), {x});
}

TEST_P(Fuse, WholeNumbersAndSpecialValuesAreExact) {
  const Tensor big = indices({(int64_t{1} << 60) + 1, -7, 16777217}), odd = constant({kNaN, -kInf, 3e38, -2.5, 300});
  const Function f = [&] {
    return Tensors{big * 3 - 1,
                   to(big, DType::i32) * 2,
                   to(odd, DType::i32),
                   to(odd, DType::u8),
                   sum(big),
                   amin(big),
                   argmax(odd),
                   isnan(amax(odd)),
                   to(odd, DType::boolean),
                   isfinite(to(odd, DType::f16)),
                   isfinite(mean(expand(odd[2], {9}))),
                   odd * 1e-60 > 0,
                   sum(empty({0, 3}, big.options()) + 1, 0)};
  };
  const Tensors fused = fuse(f), plain = f();
  for (std::size_t i = 0; i < plain.size(); ++i) EXPECT_TRUE(equal(fused[i], plain[i])) << i << ": " << fused[i];
}

TEST_P(Fuse, ATapeStepsOverItAsOneOp) {
  const Tensor x = learnable({1, 2});
  Tape tape(fuse([&] { return pow(x + 1, 2) * 3; }));
  const std::optional<TapeStep> step = tape.step();
  ASSERT_TRUE(step.has_value());
  EXPECT_CLOSE(step.value_or(TapeStep()).passed.at(0), {12, 18});
  EXPECT_FALSE(tape.step().has_value());
}

TEST_P(Fuse, ACapturedStepTrainsAsThePlainOneDoes) {
  const Tensor x = randn({32, 24}, device()), start = randn({24}, device());
  const auto trained = [&](bool is_fused) {
    const Tensor weight = clone(start).requires_grad(true);
    const std::function<Tensor()> f = [&] { return mean(pow(normalised(silu(x), weight) - 1, 2)); };
    CapturedStep step(device(), [&] {
      weight.zero_grad();
      const Tensor loss = is_fused ? fuse(f) : f();
      backward(loss);
      const NoGrad no_grad;
      weight -= weight.grad();
      return detach(loss);
    });
    for (int i = 0; i < 5; ++i) step();
    return weight;
  };
  EXPECT_CLOSE(trained(true), trained(false));
}

TEST_P(Fuse, ACapturedStepNoticesANumberThatChanges) {
  double factor = 2;
  CapturedStep step(device(), [&](const Tensor& x) { return fuse([&] { return x * factor; }); });
  const Tensor x = constant({1, 2});
  for (int i = 0; i < 2; ++i) EXPECT_CLOSE(step(x), {2, 4});
  factor = 3;
  if (device().is_cpu()) {
    EXPECT_CLOSE(step(x), {3, 6});
  } else {
    EXPECT_REFUSED(step(x), "a number", "replaced");
  }
}

TEST_P(Fuse, ThreadsFuseAtOnce) {
  const Tensor weight = leaf({40}, device()), x = randn({50, 40}, device());
  const auto f = [&] { return sum(normalised(tanh(x), weight)); };
  Tensors gradients(3);
  {
    std::vector<std::jthread> threads;
    for (Tensor& gradient : gradients) threads.emplace_back([&] { gradient = grad(fuse(f), {weight})[0]; });
  }
  for (const Tensor& gradient : gradients) EXPECT_CLOSE(gradient, grad(f(), {weight})[0]);
}

LACUNA_DEVICE_SUITE(Take);

TEST_P(Take, IndicesBroadcastAndRepeatedOnesAccumulate) {
  const Tensor x = learnable({0, 1, 2, 3, 4, 5}, {2, 3});
  const Tensor y = take(x, {unsqueeze(indices({1, 0}), 1), indices({2, 2, 0})});
  EXPECT_CLOSE(y, constant({5, 5, 3, 2, 2, 0}, {2, 3}));
  EXPECT_CLOSE(grad(sum(y), {x})[0], {1, 0, 2, 1, 0, 2});
  EXPECT_CLOSE(take(x, {indices({1})[0]}), constant({3, 4, 5}));
}

TEST_P(Take, RefusesBadIndices) {
  const Tensor x = zeros({2, 3}, device()), zero = indices({0});
  EXPECT_REFUSED(take(x, {}), "take", "0 indices");
  EXPECT_REFUSED(take(x, {zero, zero, zero}), "3 indices", "[2, 3]");
  EXPECT_REFUSED(take(x, {zero, constant({0})}), "f32");
  // Laid end to end, both would be in range.
  EXPECT_REFUSED(take(x, {zero, indices({3})}).to_vector<float>(), "take", "out of range");
  EXPECT_REFUSED(take(x, {indices({1}), indices({-1})}).to_vector<float>(), "take", "out of range");
}

}  // namespace
}  // namespace lacuna::test
