#include "tests/support/checks.h"
#include "tests/support/reference.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;

LACUNA_DEVICE_SUITE(SampledTokens);

/// Each token's probability, by the definitions.
std::vector<double> chances(std::vector<double> logits, nn::SamplingOptions options) {
  for (double& logit : logits) logit /= options.temperature;
  const auto is_before = [](const std::vector<double>& x, std::size_t a, std::size_t b) {
    return x[a] > x[b] || (x[a] == x[b] && a < b);
  };
  // Drops each token that has that much of `amounts` ahead of it.
  const auto drop = [&](const std::vector<double>& amounts, double limit) {
    const std::vector<double> given = logits;
    for (std::size_t token = 0; token < given.size(); ++token) {
      double ahead = 0;
      for (std::size_t other = 0; other < given.size(); ++other)
        ahead += is_before(given, other, token) ? amounts[other] : 0;
      if (ahead >= limit) logits[token] = -kInf;
    }
  };
  if (options.top_k > 0) drop(std::vector(logits.size(), 1.0), static_cast<double>(options.top_k));
  drop(softmax_of(logits), options.top_p);
  return softmax_of(logits);
}

TEST_P(SampledTokens, ComeAsOftenAsTheyShould) {
  constexpr int kDraws = 10000;
  const std::vector<double> logits{-kInf, 1, 2.5, -1, 1, 2, 0, -kInf};
  const std::vector<nn::SamplingOptions> cases{
      {}, {.temperature = 3}, {.top_k = 3}, {.top_k = 99}, {.top_p = 0.85}, {.top_p = 1e-9}, {2, 5, 0.7}, {1e-300}};
  for (std::size_t i = 0; i < cases.size(); ++i) {
    const Tensor lines = expand(constant(logits, {8}, kFloats[i % kFloats.size()]), {2, kDraws / 2, 8});
    const Tensor tokens = nn::sample_tokens(lines, cases[i]);
    ASSERT_EQ(tokens.shape(), Shape(2, kDraws / 2));
    const std::vector<int64_t> drawn = tokens.to_vector<int64_t>();
    const std::vector<double> expected = chances(logits, cases[i]);
    for (int token = 0; token < 8; ++token) {
      const double p = expected[token];
      EXPECT_NEAR(std::ranges::count(drawn, token), kDraws * p, 4.5 * std::sqrt(kDraws * p * (1 - p)))
          << "case " << i << ", token " << token;
    }
  }
}

TEST_P(SampledTokens, AtTemperatureZeroAreTheLikeliestAndAnyShapeWillDo) {
  const Tensor logits = learnable({1, 3, 3, 3e38, -3e38, 0}, {2, 3});
  EXPECT_THAT(nn::sample_tokens(logits, {.temperature = 0}).to_vector<int>(), ElementsAre(1, 0));
  EXPECT_THAT(nn::sample_tokens(logits, {.top_k = 1}).to_vector<int>(), ElementsAre(1, 0));
  EXPECT_EQ(nn::sample_tokens(logits[1], {.top_p = 0.5}).shape(), Shape());
  EXPECT_EQ(nn::sample_tokens(zeros({0, 3}, device()), {.top_k = 2, .top_p = 0.5}).shape(), Shape(0));
}

TEST_P(SampledTokens, FollowTheSeedOnEveryDeviceAndInAReplay) {
  const Tensor logits = randn({3, 2000}), on_device = to(logits, device());
  for (const nn::SamplingOptions& options : {nn::SamplingOptions{0.8}, {0.8, 40, 0.9}, {0.8, 0, 0.9}}) {
    Generator own(7), same(7);
    CapturedStep step(device(), [&] { return nn::sample_tokens(on_device, options, own); });
    std::vector<int64_t> before;
    for (int call = 0; call < 4; ++call) {
      const std::vector<int64_t> drawn = step().to_vector<int64_t>();
      EXPECT_EQ(drawn, nn::sample_tokens(logits, options, same).to_vector<int64_t>());
      EXPECT_NE(std::exchange(before, drawn), drawn);
    }
  }
}

TEST_P(SampledTokens, RefuseWhatGivesNoProbabilities) {
  for (const std::vector<double>& line : {std::vector{0.0, kNaN}, {0.0, kInf}, {-kInf, -kInf}}) {
    for (const nn::SamplingOptions& options : {nn::SamplingOptions{0}, {1}, {1, 1, 0.5}})
      EXPECT_REFUSED(nn::sample_tokens(constant(line), options).item<int>(), "sample_tokens", "NaN", "not finite");
  }
  const Tensor logits = constant({1, 2});
  EXPECT_REFUSED(nn::sample_tokens(logits, {.temperature = -1}), "temperature");
  EXPECT_REFUSED(nn::sample_tokens(logits, {.top_k = -1}), "top_k");
  EXPECT_REFUSED(nn::sample_tokens(logits, {.top_p = 0}), "top_p");
  EXPECT_REFUSED(nn::sample_tokens(zeros({2, 0})), "[..., vocabulary]");
  EXPECT_REFUSED(nn::sample_tokens(indices({1})), "logits");
}

}  // namespace
}  // namespace lacuna::test
