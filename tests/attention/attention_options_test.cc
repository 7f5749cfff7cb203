// What the table of cases cannot show: routes, very long sums, and the edges of the score's options.

#include <cmath>
#include <cstdlib>

#include "lacuna/sparse/attention/route/control.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using detail::Route;
using detail::RouteControl;

LACUNA_DEVICE_SUITE(AttentionOptionEdges);

/// Calls the body once to learn its routes, and then on each.
void on_every_route(const std::function<void()>& body) {
  RouteControl control;
  body();
  ASSERT_FALSE(control.possible.empty());
  for (const Route& route : control.possible) {
    SCOPED_TRACE(printed(route));
    control.forced = route;
    body();
  }
}

DType tiled_dtype(Device device) { return device.is_cpu() ? DType::f32 : DType::bf16; }

TEST_P(AttentionOptionEdges, ARouteThatCannotRunIsRefused) {
  const Tensor x = zeros({64, 8}, {DType::f64, device()});
  const RouteControl control(Route{.tile = 32});
  EXPECT_REFUSED(attention(x, x, x), "tiles32", "cannot run");
}

TEST_P(AttentionOptionEdges, TheRowKernelNeverReadsAKeyThatTheMaskHides) {
  for (const DType dtype : kFloats) {
    const Tensor q = learnable({1}, {1, 1}, dtype), k = learnable({kNaN, 0}, {2, 1}, dtype),
                 v = learnable({kNaN, 5}, {2, 1}, dtype);
    const Tensor out =
        attention(q, k, v, {.kernel = AttentionKernel::rows, .mask = constant({0, 1}, {2}, DType::boolean)});
    backward(sum(out));
    EXPECT_CLOSE(out, std::vector{5.0});
    EXPECT_CLOSE(q.grad(), std::vector{0.0});
    EXPECT_CLOSE(v.grad(), {0, 1});
  }
}

TEST_P(AttentionOptionEdges, AWhollyMaskedRowHasAnLseOfMinusInfinity) {
  on_every_route([] {
    const Tensor x = ones({2, 8}, {tiled_dtype(device()), device()}).requires_grad(true);
    const auto [out, lse] =
        attention_with_lse(x, x, x, {.scale = 0.5, .mask = constant({0, 1}, {2, 1}, DType::boolean)});
    EXPECT_CLOSE(select(out, 1, 0), {0, 1});
    EXPECT_CLOSE(lse, {-kInf, 4 + std::log(2)});
    EXPECT_CLOSE(select(grad(lse, {x}, {.seed = ones_like(lse)})[0], 1, 0), {0.25, 0.75});
  });
}

TEST_P(AttentionOptionEdges, PositionsAreSubtractedBeforeTheyAreRounded) {
  constexpr int64_t kKeys = 100001;
  const TensorOptions options(tiled_dtype(device()), device());
  const Tensor v = to(reshape(eq(arange(kKeys, device()), kKeys - 2), {kKeys, 1}), options);
  const Tensor out = attention(zeros({1, 1}, options), zeros_like(v), v, {.alibi_slopes = constant({std::log(2)})});
  EXPECT_CLOSE(out, std::vector{0.25});
}

TEST_P(AttentionOptionEdges, TheTablesGradientsAreRepeatable) {
  set_deterministic(true);
  const Tensor x = randn({2, 2, 200, 40}, {tiled_dtype(device()), device()}), upstream = randn_like(x);
  const Tensors tables{learnable({0.1, 0.01}), randn({2, 41}, device()).requires_grad(true), learnable({1, 2})};
  on_every_route([&] {
    const auto gradients = [&] {
      return grad(attention(x, x, x, {.alibi_slopes = tables[0], .relative_bias = tables[1], .sinks = tables[2]}),
                  tables, {.seed = upstream});
    };
    const Tensors first = gradients(), second = gradients();
    for (std::size_t i = 0; i < tables.size(); ++i) EXPECT_TRUE(equal(first[i], second[i])) << "table " << i;
  });
}

TEST_P(AttentionOptionEdges, MemoryFollowsTheLengthWithEveryOption) {
  constexpr int64_t kLength = 50000;
  const Pattern pattern = patterns::causal(kLength) & patterns::window(kLength, 40);
  const Tensor x = randn({1, kLength, 32}, {tiled_dtype(device()), device()}).requires_grad(true);
  const AttentionOptions options{.dropout = 0.1,
                                 .mask = rand({kLength}, device()) < 0.9,
                                 .softcap = 9,
                                 .alibi_slopes = learnable({0.1}),
                                 .relative_bias = learnable({1, 2, 3}, {1, 3}),
                                 .sinks = learnable({0})};
  reset_peak_memory(device());
  const int64_t before = memory_stats(device()).allocated;
  backward(attention(x, x, x, pattern, options), {.seed = x});
  EXPECT_LT(memory_stats(device()).peak - before, 7 * x.numel() * element_size(x.dtype()));
}

TEST_P(AttentionOptionEdges, DecodingGivesTheLastRowsOfTheWholeSequence) {
  const TensorOptions options(tiled_dtype(device()), device());
  const Tensor q = randn({4, 700, 64}, options).requires_grad(true), k = randn({2, 700, 64}, options),
               v = randn_like(k);
  const Tensor whole = attention(q, k, v, patterns::causal(700) & patterns::window(700, 600));
  const NoGrad no_grad;
  for (const auto& [begin, end] : {std::pair(0, 1), {63, 64}, {639, 642}, {699, 700}}) {
    const Pattern pattern =
        patterns::rectangular::causal(end - begin, end) & patterns::rectangular::window(end - begin, end, 600);
    EXPECT_CLOSE(attention(slice(q, 1, begin, end), slice(k, 1, 0, end), slice(v, 1, 0, end), pattern),
                 slice(whole, 1, begin, end));
  }
}

TEST_P(AttentionOptionEdges, TheWeightsAreThoseThatItApplies) {
  const Tensor q = randn({2, 9, 4}, device()), k = randn({1, 12, 4}, device());
  const AttentionOptions options{.mask = rand({9, 12}, device()) < 0.7,
                                 .softcap = 1,
                                 .alibi_slopes = constant({0.5, 0.1}),
                                 .relative_bias = randn({2, 5}, device()),
                                 .sinks = constant({0, 1})};
  EXPECT_CLOSE(to_dense(attention_weights(q, k, patterns::full(9, 12), options)),
               attention(q, k, unsqueeze(eye(12, device()), 0), options));
}

TEST_P(AttentionOptionEdges, SumsOverAMillionKeysDoNotDrift) {
  constexpr int64_t kKeys = 1000000;
  const Tensor v = full({kKeys, 1}, 0.1, device());
  for (const AttentionKernel kernel : {AttentionKernel::rows, AttentionKernel::tiles16}) {
    const Tensor q = zeros({1, 1}, device()).requires_grad(true);
    const auto [out, lse] = attention_with_lse(q, v, v, {.kernel = runnable(kernel, q)});
    EXPECT_CLOSE(out, std::vector{0.1}) << kernel;
    EXPECT_CLOSE(grad(sum(lse), {q})[0], std::vector{0.1}) << kernel;
  }
}

TEST_P(AttentionOptionEdges, SumsOverManyQueriesDoNotDrift) {
  constexpr int64_t kQueries = 100000;
  const Tensor q = zeros({2, kQueries, 1}, device());
  for (const AttentionKernel kernel : {AttentionKernel::rows, AttentionKernel::tiles64}) {
    const Tensor v = zeros({2, 1, 1}, device()).requires_grad(true);
    backward(attention(q, zeros_like(v), v, {.kernel = runnable(kernel, q)}), {.seed = full_like(q, 0.1)});
    EXPECT_CLOSE(v.grad(), {kQueries * 0.1, kQueries * 0.1}) << kernel;
  }
}

TEST(AttentionOptions, ALongRowMayRiseAfterItsSumsHaveCarried) {
  const Tensor k = reshape(arange(5000, DType::f32) / 500, {5000, 1}), v = randn({5000, 3}) + 1,
               q = tensor({1.0F, -1.0F}, {2, 1});
  const Tensor expected = matmul(softmax(linear(to(q, DType::f64), to(k, DType::f64))), to(v, DType::f64));
  on_every_route([&] { EXPECT_CLOSE(attention(q, k, v), expected); });
}

TEST(AttentionOptions, ModulesPassThemOn) {
  const nn::TransformerBlock block(8, 2);
  const Tensor x = randn({3, 6, 8}), start = slice(x, 1, 0, 4), is_real = arange(6) < 4;
  const Pattern every = patterns::full(6, 6);
  EXPECT_CLOSE(slice(block(x, every, {.mask = is_real}), 1, 0, 4), block(start, patterns::full(4, 4)));
  EXPECT_CLOSE(block.self_attn(x, x, every, {.mask = is_real}), block.self_attn(x, start, patterns::full(6, 4)));
  EXPECT_REFUSED(block(x, every, {.dropout = 0.1}), "constructor");

  // A cached token stands at the last position.
  const NoGrad no_grad;
  const AttentionOptions options{.alibi_slopes = tensor({0.5F, 2.0F})};
  nn::KVCache cache;
  block(slice(x, 1, 0, 5), patterns::causal(5), options, &cache);
  EXPECT_CLOSE(block(slice(x, 1, 5, 6), patterns::full(1, 6), options, &cache),
               slice(block(x, patterns::causal(6), options), 1, 5, 6));
}

TEST(AttentionOptions, AreChecked) {
  const Tensor x = zeros({2, 3, 4, 8}), keep = ones({4}, DType::boolean);
  EXPECT_REFUSED(attention(x, x, x, {.bias = keep}), "`mask`", "-inf");
  EXPECT_REFUSED(attention(x, x, x, {.mask = ones({4})}), "mask must be boolean", "`bias`");
  EXPECT_REFUSED(attention(x, x, x, {.mask = ones({2, 4}, DType::boolean)}), "mask", "[2, 4]");
  for (const double cap : {-1.0, kInf, kNaN}) EXPECT_REFUSED(attention(x, x, x, {.softcap = cap}), "softcap");
  EXPECT_REFUSED(attention(x, x, x, {.alibi_slopes = ones({2})}), "alibi_slopes", "[3]");
  EXPECT_REFUSED(attention(x, x, x, {.relative_bias = ones({3, 4})}), "relative_bias", "2R + 1");
  EXPECT_REFUSED(attention(x, x, x, {.sinks = ones({3}, DType::f64)}), "sinks", "f64");
  EXPECT_REFUSED(attention(x, x, x, {.query_offset = INT64_MIN}), "query_offset");
  EXPECT_REFUSED(merge_attention({}), "at least one");
  EXPECT_REFUSED(merge_attention({{x, zeros({2, 3, 4})}, {x, zeros({2, 3})}}), "lse of part 1");
}

/// Its destructor runs after the thread's own objects have gone.
struct AttendsLast {
  // NOLINTNEXTLINE(bugprone-exception-escape): an exception should fail the test.
  ~AttendsLast() { std::_Exit(static_cast<int>(sum(attention(x, x, x)).item<double>())); }

  Tensor x = ones({2, 3});
};

TEST(AttentionDeathTest, RunsInAStaticDestructor) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto leave = [] {
    static const AttendsLast last;
    attention(last.x, last.x, last.x);
    std::exit(0);
  };
  EXPECT_EXIT(leave(), testing::ExitedWithCode(6), "");
}

}  // namespace
}  // namespace lacuna::test
