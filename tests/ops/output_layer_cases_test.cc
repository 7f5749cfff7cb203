// linear_cross_entropy, and what cross_entropy makes of 16-bit logits.

#include <cmath>
#include <numeric>

#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(OutputLayer);

OpCase classified(const std::string& name, int64_t classes, const LinearCrossEntropyOptions& options) {
  const Index targets{2, options.ignore_index, 0, classes - 1, options.ignore_index, 1};
  const auto loss_of = [=](const Arrays& x, const Index& i) {
    const int64_t target = targets[i[0] * 3 + i[1]];
    const std::vector<double> token = x[0].line({i[0], i[1], 0}, 2);
    std::vector<double> scores;
    for (int64_t row = 0; row < classes; ++row) {
      const double logit = std::inner_product(token.begin(), token.end(), x[1].line({row, 0}, 1).begin(), 0.0);
      scores.push_back(options.softcap > 0 ? options.softcap * std::tanh(logit / options.softcap) : logit);
    }
    const double spread = options.label_smoothing / static_cast<double>(classes);
    double loss = 0;
    for (int64_t row = 0; const double chance : softmax_of(scores))
      loss -= (spread + (row++ == target ? 1 - options.label_smoothing : 0)) * std::log(chance);
    return target == options.ignore_index ? 0 : loss;
  };
  return {name,
          {{{2, 3, 5}}, {{classes, 5}, -1, 1}},
          [=](const Tensors& x) {
            return to(linear_cross_entropy(x[0], x[1], tensor(targets, {2, 3}, x[0].device()), options), x[0].dtype());
          },
          [=](const Arrays& x) {
            Array losses({2, 3}, [&](const Index& i) { return loss_of(x, i); });
            if (options.reduction == Reduction::none) return losses;
            return Array({}, std::vector{total(losses.values) / (options.reduction == Reduction::mean ? 4 : 1)});
          }};
}

std::vector<OpCase> output_layers() {
  return {
      classified("mean", 65, {}),
      classified("sum", 2304, {.ignore_index = 7, .reduction = Reduction::sum}),
      classified("each", 3, {.reduction = Reduction::none}),
      classified("smoothed", 13, {.label_smoothing = 0.3}),
      classified("capped", 24, {.softcap = 1.5}),
      classified("everything", 37, {.reduction = Reduction::none, .label_smoothing = 0.2, .softcap = 2}),
  };
}

const bool kRegistered = register_cases("OutputLayerCases", output_layers);

double relative_error(const Tensor& found, const Tensor& exact) {
  return std::sqrt((sum(pow(to(found, exact.dtype()) - exact, 2)) / sum(pow(exact, 2))).item<double>());
}

TEST_P(OutputLayer, GoesThroughManyTokensInChunks) {
  const int64_t tokens = device().is_cpu() ? 2100 : 9000, classes = device().is_cpu() ? 4099 : 50257;
  const Tensor weight = (randn({classes, 8}, device()) / 2).requires_grad(true);
  const Tensor targets = randint(0, classes, {tokens}, {DType::i64, device()});
  const Tensor x = randn({tokens, 8}, {DType::bf16, device()}).requires_grad(true);
  const Tensor exact = cross_entropy(linear(to(x, DType::f32), weight), targets);
  const Tensors expected = grad(exact, {x, weight});
  for (const Reduction reduction : {Reduction::mean, Reduction::none}) {
    reset_peak_memory(device());
    const int64_t before = memory_stats(device()).allocated;
    const Tensor loss = mean(linear_cross_entropy(x, weight, targets, {.reduction = reduction}));
    const Tensors found = grad(loss, {x, weight});
    EXPECT_LT(memory_stats(device()).peak - before, tokens * classes * (device().is_cpu() ? 2 : 1));
    EXPECT_NEAR(loss.item<double>(), exact.item<double>(), 2e-3);
    EXPECT_LT(relative_error(found[0], to(expected[0], DType::f32)), 1e-2);
    EXPECT_LT(relative_error(found[1], expected[1]), 1e-2);
  }
}

TEST_P(OutputLayer, HoldsAtAnySizeOfLogitsAndIgnoresNaN) {
  const int64_t tokens = device().is_cpu() ? 30 : 777, classes = 3001;
  const Tensor targets = randint(0, classes, {tokens}, {DType::i64, device()});
  const Tensor is_kept = rand({tokens}, device()) < 0.9, wanted = where(is_kept, targets, -100);
  // Whole numbers up to 256 are exact in bf16. The last column moves all of a row's logits together.
  const Tensor digits = to(randint(-1, 2, {classes, 24}, {DType::i64, device()}), DType::f64);
  const Tensor is_last = eq(arange(24, device()), 23), weight = where(is_last, 1, digits).requires_grad(true);
  const Tensor any = to(randint(-1, 2, {tokens, 24}, {DType::i64, device()}), DType::f64);
  const Tensor narrow_weight = to(detach(weight), DType::f32).requires_grad(true);
  for (const auto& [name, values] : {std::pair("small", any),
                                     {"low", where(is_last, -120, any)},
                                     {"spread", 10 * any},
                                     {"sure", where(is_last, 100, 3 * index_select(digits, 0, targets))}}) {
    SCOPED_TRACE(name);
    const Tensor x = clone(values).requires_grad(true);
    const Tensor narrow = to(where(unsqueeze(is_kept, 1), values, kNaN), DType::bf16).requires_grad(true);
    const Tensor exact = cross_entropy(linear(x, weight), wanted),
                 loss = linear_cross_entropy(narrow, narrow_weight, wanted);
    EXPECT_NEAR(loss.item<double>(), exact.item<double>(), 2e-3 * exact.item<double>() + 1e-7);
    const Tensors expected = grad(exact, {x, weight}), found = grad(loss, {narrow, narrow_weight});
    for (const int i : {0, 1}) {
      const Tensor error = amax(abs(to(found[i], DType::f64) - expected[i]));
      EXPECT_LT(error.item<double>(), 1e-2 * amax(abs(expected[i])).item<double>() + 1e-8);
    }
  }
}

TEST_P(OutputLayer, LosesNoSmallGradientInF16) {
  // No token has one of the later classes, whose gradients are therefore sums of tiny terms.
  const Tensor x = to(randn({16, 8}, device()) + 1, DType::f16), targets = zeros({16}, {DType::i64, device()});
  const Tensor weight = (randn({30000, 8}, device()) / 16).requires_grad(true);
  for (const Reduction reduction : {Reduction::mean, Reduction::none}) {
    const auto of_rare_classes = [&](const Tensor& tokens) {
      const Tensor loss = linear_cross_entropy(tokens, weight, targets, {.reduction = reduction});
      return slice(grad(sum(loss) * 1e-6, {weight})[0], 0, 1, 30000);
    };
    EXPECT_LT(relative_error(of_rare_classes(x), of_rare_classes(to(x, DType::f32))), 4e-4);
  }
}

TEST_P(OutputLayer, IgnoresWhatAnIgnoredTokenHolds) {
  const Tensor weight = learnable({1, 2, -1, 0, 0.5, 1}, {3, 2}), targets = indices({1, -100, 2});
  for (const Reduction reduction : {Reduction::mean, Reduction::none}) {
    for (const bool is_recorded : {false, true}) {
      const auto results = [&](double hidden) {
        const Tensor x = learnable({1, 0, hidden, hidden, -1, 2}, {3, 2}, DType::bf16);
        const Tensor loss = linear_cross_entropy(x, weight, targets, {.reduction = reduction});
        const Tensor seed = loss.dim() == 0 ? Tensor() : constant({1, hidden, -2});
        const Tensors found = grad(loss, {x, weight}, {.seed = seed, .create_graph = is_recorded});
        return cat({flatten(loss), flatten(to(found[0], DType::f32)), flatten(found[1])});
      };
      EXPECT_TRUE(equal(results(kNaN), results(0)));
    }
  }
}

TEST_P(OutputLayer, OfNoTokensIsZero) {
  const Tensor weight = learnable({1, 2}, {2, 1});
  for (const Reduction reduction : {Reduction::mean, Reduction::none}) {
    const Tensor loss =
        sum(linear_cross_entropy(zeros({0, 1}, device()), weight, indices({}), {.reduction = reduction}));
    EXPECT_CLOSE(loss, std::vector{0.0});
    EXPECT_CLOSE(grad(loss, {weight})[0], {0, 0});
  }
}

TEST_P(OutputLayer, IsReplayedOnNewTokens) {
  const Tensor weight = randn({11, 8}, device()).requires_grad(true);
  const auto gradient = [&](const Tensor& x, const Tensor& targets) {
    return grad(linear_cross_entropy(x, weight, targets, {.softcap = 3}), {weight})[0];
  };
  CapturedStep step(device(), gradient);
  for (int call = 0; call < 6; ++call) {
    const Tensor x = randn({9, 8}, {DType::bf16, device()}), targets = randint(0, 11, {9}, {DType::i64, device()});
    EXPECT_CLOSE(step(x, targets), gradient(x, targets));
  }
}

TEST_P(OutputLayer, GivesTheSameGradientsInsideFuse) {
  const Tensor x = randn({9, 8}, device()).requires_grad(true), weight = randn({11, 8}, device()).requires_grad(true);
  const Tensor targets = randint(0, 11, {9}, {DType::i64, device()});
  for (const Reduction reduction : {Reduction::mean, Reduction::none}) {
    const auto loss = [&] { return 3 * sum(linear_cross_entropy(tanh(x), weight, targets, {.reduction = reduction})); };
    const Tensors fused = grad(fuse(loss), {x, weight}), plain = grad(loss(), {x, weight});
    EXPECT_CLOSE(fused[0], plain[0]);
    EXPECT_CLOSE(fused[1], plain[1]);
  }
}

TEST_P(OutputLayer, RefusesBadArguments) {
  const Tensor x = ones({2, 3}, device()), weight = ones({4, 3}, device()), targets = indices({0, 1});
  EXPECT_REFUSED(linear_cross_entropy(x, transpose(weight, 0, 1), targets), "[2, 3]", "[3, 4]");
  EXPECT_REFUSED(linear_cross_entropy(x, weight, indices({0})), "[2, 4]", "[1]");
  EXPECT_REFUSED(linear_cross_entropy(x, weight, constant({0, 1})), "targets");
  EXPECT_REFUSED(linear_cross_entropy(x, weight, targets, {.softcap = -1}), "softcap");
  EXPECT_REFUSED(linear_cross_entropy(x, weight, indices({0, 4})).item<double>(), "index 4");
}

TEST_P(OutputLayer, CrossEntropyOf16BitsIsThatOfFloat32) {
  const Tensor targets = randint(0, 1000, {40}, {DType::i64, device()});
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const Tensor logits = (4 * randn({40, 1000}, {dtype, device()})).requires_grad(true);
    const Tensor loss = cross_entropy(logits, targets, {.label_smoothing = 0.1});
    const Tensor converted = cross_entropy(to(logits, DType::f32), targets, {.label_smoothing = 0.1});
    ASSERT_EQ(loss.dtype(), DType::f32);
    EXPECT_CLOSE(loss, converted);
    EXPECT_LT(relative_error(grad(loss, {logits})[0], to(grad(converted, {logits})[0], DType::f32)), 1e-4);
  }
}

}  // namespace
}  // namespace lacuna::test
