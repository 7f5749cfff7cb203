#include <lacuna/inspect/matchers.h>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::Not;
using Function = std::function<Tensor(const Tensor&)>;

LACUNA_DEVICE_SUITE(Dependencies);

/// What two layers see, if one sees the pattern.
Pattern squared(const Pattern& pattern) {
  const Tensor steps = to(to_dense(pattern), DType::f32);
  return Pattern::from_dense(matmul(steps, steps));
}

void expect_one_and_two_layers(const Function& layer, const Pattern& pattern, const Tensor& x) {
  EXPECT_THAT(layer, DependsExactlyOn(pattern, x));
  EXPECT_THAT([&](const Tensor& in) { return layer(layer(in)); }, DependsExactlyOn(squared(pattern), x));
}

TEST_P(Dependencies, OfEveryKindOfPattern) {
  nn::TransformerBlock block(8, 2, {.dropout = 0.01});
  block.to(device());
  const Tensor x = randn({2, 16, 8}, device());
  for (const Pattern& pattern :
       {patterns::full(16, 16), patterns::causal(16), patterns::window(16, 2), patterns::dilated(16, 1, 3),
        patterns::causal(16) & (patterns::window(16, 1) | patterns::global(16, {5})), patterns::documents({3, 9, 4}),
        patterns::with_self_loops(patterns::random(16, 16, 0.1)), patterns::axial({4, 4}), patterns::swin({4, 4}, 2, 1),
        patterns::local({4, 4}, 1.1)}) {
    SCOPED_TRACE(to_text(pattern));
    expect_one_and_two_layers([&](const Tensor& in) { return block(in, pattern); }, pattern, x);
  }
  const Pattern first = patterns::window(16, 1), second = patterns::dilated(16, 1, 4);
  expect_one_and_two_layers([&](const Tensor& in) { return block(in, unsqueeze(patterns::stack({first, second}), 0)); },
                            first | second, x);
}

TEST_P(Dependencies, OfEveryKernelAndSparseFormat) {
  const Pattern pattern = patterns::causal(20) & patterns::window(20, 3);
  const Tensor x = randn({2, 20, 16}, device()) / 4, mask = to(to_dense(pattern), device());
  for (const AttentionKernel wanted : kAttentionKernels) {
    SCOPED_TRACE(printed(wanted));
    const AttentionOptions options{.kernel = runnable(wanted, x)};
    expect_one_and_two_layers([&](const Tensor& in) { return attention(in, in, in, pattern, options); }, pattern, x);
  }
  const BlockPattern tiles(pattern, 4);
  for (const Function& layer :
       std::vector<Function>{[&](const Tensor& in) { return attention(in, in, in, {.mask = mask}); },
                             [&](const Tensor& in) { return spmm(softmax(sddmm(in, in, pattern)), in); },
                             [&](const Tensor& in) { return spmm(softmax(sddmm(in, in, tiles)), in); }})
    expect_one_and_two_layers(layer, pattern, x);
}

TEST_P(Dependencies, OfEvoformerAndQuadTreeAttention) {
  nn::GatedAttention rows(4, 2, 4);
  nn::MSAColumnAttention columns(4, 2, 4);
  nn::TriangleAttention triangle(4, 2, 4, nn::TriangleNode::starting);
  nn::QuadTreeAttention quadtree(4, 2, {2});
  for (nn::Module* module : std::array<nn::Module*, 4>{&rows, &columns, &triangle, &quadtree}) module->to(device());
  const auto expect = [&](const Function& layer, bool (*sees)(int64_t, int64_t)) {
    const auto on_grid = [&](const Tensor& in) { return reshape(layer(reshape(in, {1, 4, 4, 4})), {16, 4}); };
    expect_one_and_two_layers(on_grid, patterns::from_predicate(16, 16, sees), randn({16, 4}, device()));
  };
  expect([&](const Tensor& in) { return rows(in); }, [](int64_t i, int64_t j) { return i / 4 == j / 4; });
  expect([&](const Tensor& in) { return columns(in); }, [](int64_t i, int64_t j) { return i % 4 == j % 4; });
  // Edge (a, b) takes its keys from row a, and its bias from row b.
  expect([&](const Tensor& in) { return triangle(in); },
         [](int64_t i, int64_t j) { return j / 4 == i / 4 || j / 4 == i % 4; });
  // The coarsest level sees the whole map.
  expect([&](const Tensor& in) { return quadtree(in); }, [](int64_t, int64_t) { return true; });
}

TEST_P(Dependencies, NameTheFirstPairThatLeaksOrIsMissing) {
  const Tensor x = randn({8, 8, 4}, device()).requires_grad(true);
  const Pattern causal = patterns::causal(8);
  const auto full = [](const Tensor& in) { return attention(in, in, in); };
  EXPECT_THAT(
      depends_only_on(full, causal, x).message,
      testing::StartsWith("output 0 depends on input 1, which the pattern does not allow; there are 28 such pairs\n"));

  const auto centred = [&](const Tensor& in) { return attention(in, in, in - detach(mean(in)), causal); };
  EXPECT_THAT(centred(x), Not(FlowsTo(x, {.dim = 1, .from = 5, .to = 6})));
  EXPECT_THAT(centred, Not(DependsOnlyOn(causal, x)));
  EXPECT_THAT([](const Tensor& in) { return in - amin(in); },
              DependsExactlyOn(patterns::full(8, 8), x, {.samples_mix = true}));

  EXPECT_THAT(relu, DependsOnlyOn(causal, x));
  EXPECT_THAT(depends_exactly_on(relu, causal, x).message, testing::StartsWith("output 1 does not depend on input 0"));
  EXPECT_EQ(depends_only_on(ones_like, causal, x).message, "the output does not depend on the input at all");
}

TEST_P(Dependencies, TakeTokensNarrowDomainsAndEmptyInputs) {
  const Tensor table = randn({5, 4}, device()), tokens = reshape(indices({0, 4, 2, 2, 1, 4}), {1, 6});
  const auto model = [&](const Tensor& ids) {
    const Tensor h = embedding(ids, table);
    return attention(h, h, h, patterns::causal(6));
  };
  EXPECT_THAT(model, DependsExactlyOn(patterns::causal(6), tokens, {.input_dim = -1}));
  const Tensor p = rand({4, 3}, device()), lower = to(to_dense(patterns::causal(4)), p.options());
  EXPECT_THAT([&](const Tensor& in) { return matmul(lower, log(in)); }, DependsExactlyOn(patterns::causal(4), p));
  EXPECT_THAT([&](const Tensor& in) { return binary_cross_entropy(in, p * p, {Reduction::none}); },
              DependsExactlyOn(patterns::window(4, 0), p));
  EXPECT_THAT([](const Tensor& in) { return in + 1e-4 * mean(in); },
              DependsExactlyOn(patterns::window(4, 0), p, {.tolerance = 1e-3}));
  EXPECT_EQ(dependencies(relu, zeros({0, 3, 2}, device())).nnz(), 0);
}

TEST_P(Dependencies, FindTheTokensWhenThereAreAsManySamples) {
  const Tensor table = randn({9, 4}, device()), ids = randint(0, 9, {6, 6}, {DType::i64, device()});
  const Pattern causal = patterns::causal(6);
  const auto layer = [&](const Tensor& h) { return attention(h, h, h, causal); };
  EXPECT_THAT([&](const Tensor& in) { return layer(embedding(in, table)); }, DependsExactlyOn(causal, ids));
  EXPECT_THAT([&](const Tensor& in) { return sum(layer(embedding(in, table)), -1); }, DependsExactlyOn(causal, ids));
  EXPECT_THAT([&](const Tensor& in) { return sum(layer(in), -1); }, DependsExactlyOn(causal, embedding(ids, table)));
}

TEST_P(Dependencies, SeePastWeightsThatStartAtZero) {
  const Tensor x = randn({2, 6, 4}, device()), nothing = zeros({4, 4}, device());
  const Pattern causal = patterns::causal(6);
  const auto block = [](const Pattern& pattern, const Tensor& weight) {
    return [=](const Tensor& in) { return in + linear(attention(in, in, in, pattern), weight); };
  };
  const Tensor learned = clone(nothing).requires_grad(true);
  const Tensor frozen = clone(nothing).requires_grad(true).requires_grad(false);
  for (const Tensor& weight : {learned, frozen}) {
    EXPECT_THAT(depends_only_on(block(patterns::full(6, 6), weight), causal, x).message,
                testing::StartsWith("output 0 depends on input 1"));
    EXPECT_THAT(block(causal, weight), DependsExactlyOn(causal, x));
    EXPECT_TRUE(equal(weight, nothing));
  }
  EXPECT_THAT(depends_only_on(block(patterns::full(6, 6), nothing), causal, x).message,
              testing::HasSubstr("zeros that may hide"));
}

TEST_P(Dependencies, AnotherKernelsRoundingIsNoLeak) {
  set_deterministic(true);
  const nn::MoBA moba({2, 5});
  const Pattern causal = patterns::causal(33);
  manual_seed(0);
  const Tensor x = randn({1, 2, 33, 8}, device());
  EXPECT_THAT([&](const Tensor& in) { return moba(in, in, in); }, DependsOnlyOn(causal, x));

  // The same on purpose: the last position picks the order of a sum.
  const auto reordered = [](const Tensor& in) {
    return select(flatten(in), 0, -1).item<double>() > 0 ? (in + 0.7) + 0.1 : in + (0.7 + 0.1);
  };
  const CheckResult result = depends_only_on(reordered, causal, x);
  EXPECT_TRUE(result);
  EXPECT_THAT(result.message, testing::HasSubstr("only the rounding changes"));
}

TEST_P(Dependencies, ALeakAsSmallAsRoundingIsFound) {
  for (const DType dtype : kFloats) {
    const Tensor x = randn({2, 6, 8}, {dtype, device()});
    const double last_digit = dtype == DType::f64   ? 2e-16
                              : dtype == DType::f32 ? 1e-7
                              : dtype == DType::f16 ? 1e-3
                                                    : 8e-3;
    for (const Function& leak : {Function([](const Tensor& in) { return mean(in); }),
                                 Function([](const Tensor& in) { return tanh(slice(in, -2, 5, 6)); }),
                                 Function([](const Tensor& in) { return sign(slice(in, -2, 5, 6)); })}) {
      EXPECT_THAT([&](const Tensor& in) { return in + last_digit * detach(leak(in)); },
                  Not(DependsOnlyOn(patterns::causal(6), x)))
          << dtype;
    }
  }
}

TEST_P(Dependencies, ASlightLeakIsFoundAmongFewTokens) {
  const Tensor table = randn({3, 8}, device()), ids = reshape(indices({0, 1, 2, 1}), {1, 4});
  const auto leaky = [&](const Tensor& in) {
    const Tensor h = embedding(in, table);
    return h + 1e-6 * slice(h, 1, 3, 4);
  };
  EXPECT_THAT(leaky, Not(DependsOnlyOn(patterns::causal(4), ids)));
}

TEST_P(Dependencies, RefuseWhatTheyCannotMeasure) {
  const Tensor x = rand({4, 3}, device());
  int calls = 0;
  EXPECT_REFUSED(dependencies([&](const Tensor& in) { return in * ++calls; }, x), "different results");
  EXPECT_REFUSED(dependencies(lacuna::log, -x), "holds a NaN");
  EXPECT_REFUSED(dependencies([&](const Tensor& in) { return sqrt(-abs(in - x)); }, x), "every change to position 0");
  EXPECT_REFUSED(dependencies(relu, x, {.input_dim = 2}), "dependencies", "out of range");
  EXPECT_REFUSED(dependencies(lacuna::abs, ones({2, 2}, DType::i64)), "no other valid value");
  EXPECT_REFUSED(depends_only_on(relu, patterns::causal(3), x), "the pattern is [3, 3]", "[4, 4]");
}

}  // namespace
}  // namespace lacuna::test
