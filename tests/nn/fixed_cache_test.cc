// A KVCache of fixed capacity gives what attention over the whole text does, also when a CapturedStep replays it.

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(FixedCache);

/// The queries, keys and values of a text, for 4 heads and 2 key heads.
struct Text {
  Text(int64_t length, TensorOptions options, int64_t width = 8, int64_t value_width = 8)
      : q(randn({2, 4, length, width}, options)),
        k(randn({2, 2, length, width}, options)),
        v(randn({2, 2, length, value_width}, options)) {}

  template <class Step>
  Tensor feed(Step&& step, int64_t begin, int64_t end) const {
    return step(slice(q, 2, begin, end), slice(k, 2, begin, end), slice(v, 2, begin, end));
  }
  Tensor whole(const Pattern& pattern, const AttentionOptions& options = {}) const {
    return attention(to(q, DType::f64), to(k, DType::f64), to(v, DType::f64), pattern, options);
  }

  Tensor q, k, v;
};

auto attending(nn::KVCache& cache, const Pattern& pattern, const AttentionOptions& options = {}) {
  return [&cache, pattern, options](const Tensor& q, const Tensor& k, const Tensor& v) {
    return cache.attend(q, k, v, pattern, options);
  };
}

/// The results from token `prompt` on, which come `stride` at a time.
Tensor decoded(const Text& text, const Pattern& pattern, int64_t prompt, int64_t stride = 1,
               const AttentionOptions& options = {}) {
  const NoGrad no_grad;
  nn::KVCache cache(text.q.size(2), text.q.device());
  CapturedStep step(text.q.device(), attending(cache, pattern, options));
  text.feed(step, 0, prompt);
  Tensors results;
  for (int64_t at = prompt; at < cache.capacity(); at += stride) results.push_back(text.feed(step, at, at + stride));
  EXPECT_EQ(cache.size(), cache.capacity());
  return cat(results, 2);
}

TEST_P(FixedCache, TakesEveryDtypeAndWidth) {
  const Pattern causal = patterns::causal(70);
  for (const DType dtype : kFloats) {
    for (const auto& [width, value_width] : {std::pair{3, 5}, {64, 64}, {24, 136}, {300, 270}}) {
      const Text text(70, {dtype, device()}, width, value_width);
      EXPECT_CLOSE(decoded(text, causal, 62), slice(text.whole(causal), 2, 62, 70).to_vector<double>())
          << dtype << ", widths " << width << " and " << value_width;
    }
  }
}

TEST_P(FixedCache, TakesAnyPattern) {
  constexpr int64_t kLength = 24;
  const Text text(kLength, device());
  const Pattern causal = patterns::causal(kLength);
  for (const Pattern& pattern : {causal & patterns::window(kLength, 3), causal & patterns::dilated(kLength, kLength, 2),
                                 causal & ~causal, Pattern::from_dense(tril(rand({kLength, kLength})) > 0.6),
                                 Pattern::from_dense(tril(rand({1, 4, kLength, kLength})) > 0.3)}) {
    EXPECT_CLOSE(decoded(text, pattern, 0, 3), text.whole(pattern));
  }
}

TEST_P(FixedCache, TakesALongText) {
  const NoGrad no_grad;
  constexpr int64_t kLength = 2100, kPrompt = kLength - 5;
  const Text text(kLength, device());
  const Tensor sinks = randn({4}, device());
  nn::KVCache cache(kLength, device());
  text.feed(attending(cache, patterns::window(kLength, 0)), 0, kPrompt);
  CapturedStep step(device(), attending(cache, patterns::causal(kLength), {.sinks = sinks}));
  for (int64_t end = kPrompt + 1; end <= kLength; ++end) {
    EXPECT_CLOSE(text.feed(step, end - 1, end), attention(slice(text.q, 2, end - 1, end), slice(text.k, 2, 0, end),
                                                          slice(text.v, 2, 0, end), {.sinks = sinks}));
  }
}

TEST_P(FixedCache, TakesTheOptionsOfAttention) {
  const TensorOptions options(DType::f64, device());
  const Text text(12, options);
  const Pattern causal = patterns::causal(12);
  const AttentionOptions all{.scale = 0.7,
                             .bias = randn({2, 4, 1, 12}, options),
                             .mask = rand({2, 1, 1, 12}, options) > 0.3,
                             .softcap = 2,
                             .alibi_slopes = rand({4}, options),
                             .relative_bias = randn({4, 7}, options),
                             .sinks = randn({4}, options)};
  EXPECT_CLOSE(decoded(text, causal, 2, 2, all), slice(text.whole(causal, all), 2, 2, 12));
}

TEST_P(FixedCache, WhatLiesBeyondThePositionHasNoEffect) {
  const NoGrad no_grad;
  const Text text(10, device()), spoiled(10, device());
  fill_(spoiled.k, kNaN), fill_(spoiled.v, kNaN);
  nn::KVCache cache(10, device());
  CapturedStep step(device(), attending(cache, patterns::full(10, 10)));
  for (int at = 0; at < 10; ++at) spoiled.feed(step, at, at + 1);
  cache.clear();
  const Tensor expected = text.whole(patterns::causal(10));
  for (const int at : {0, 1, 2, 3, 4, 2, 3, 4, 5}) {
    cache.truncate(at);
    EXPECT_CLOSE(cache.positions(2), indices({at, at + 1}));
    EXPECT_CLOSE(text.feed(step, at, at + 1), slice(expected, 2, at, at + 1));
  }
}

TEST_P(FixedCache, RefusesToRunPastItsCapacity) {
  const NoGrad no_grad;
  const Text text(14, device());
  const Pattern causal = patterns::causal(14);
  for (const int64_t capacity : {1, 2, 3, 11}) {
    nn::KVCache cache(capacity, device());
    CapturedStep step(device(), attending(cache, causal));
    for (int64_t at = 0; at < capacity; ++at) text.feed(step, at, at + 1);
    EXPECT_REFUSED(text.feed(step, 13, 14), "capacity");
    EXPECT_EQ(cache.size(), capacity);
    cache.truncate(capacity - 1);
    EXPECT_CLOSE(text.feed(step, capacity - 1, capacity), slice(text.whole(causal), 2, capacity - 1, capacity));
  }
  // A step may append more than once.
  nn::KVCache cache(11, device());
  CapturedStep twice(
      device(), [&] { return text.feed(attending(cache, causal), 0, 1), text.feed(attending(cache, causal), 1, 2); });
  for (int call = 0; call < 5; ++call) twice();
  EXPECT_EQ(cache.size(), 10);
  EXPECT_REFUSED(twice(), "capacity");
}

TEST_P(FixedCache, RefusesWhatItCannotDo) {
  const Text text(4, device());
  const Pattern causal = patterns::causal(4);
  nn::KVCache cache(4, device()), growing;
  EXPECT_REFUSED(text.feed(attending(cache, causal), 0, 1), "NoGrad");
  const NoGrad no_grad;
  text.feed(attending(cache, causal), 0, 1);
  EXPECT_REFUSED(nn::KVCache(0, device()), "capacity");
  EXPECT_REFUSED(growing.positions(1), "fixed capacity");
  EXPECT_REFUSED(text.feed(attending(growing, causal), 1, 2), "fixed capacity");
  EXPECT_REFUSED(text.feed(attending(cache, patterns::full(1, 2)), 1, 2), "whole text", "[4, 4]");
  EXPECT_REFUSED(text.feed(attending(cache, causal, {.dropout = 0.5}), 1, 2), "dropout");
  EXPECT_REFUSED(text.feed(attending(cache, causal, {.bias = ones({1, 2}, device())}), 1, 2), "bias");
  EXPECT_REFUSED(cache.attend(slice(text.q, 2, 0, 1), text.k, text.v, causal), "same tokens");
  EXPECT_REFUSED(Text(1, device(), 16).feed(attending(cache, causal), 0, 1), "another shape");
  EXPECT_CLOSE(text.feed(attending(cache, causal), 1, 4), slice(text.whole(causal), 2, 1, 4));
}

TEST_P(FixedCache, AReplayRefusesTokensFromOtherWeights) {
  const NoGrad no_grad;
  bool fails = false;
  nn::TransformerBlock block(8, 2, {.activation = [&](const Tensor& x) { return fails ? reshape(x, {7}) : x; }});
  block.to(device());
  const Tensor x = randn({1, 8}, device());
  const Pattern causal = patterns::causal(20);
  nn::KVCache cache(20, device());
  CapturedStep step(device(), [&] { return block(x, causal, &cache); });
  for (int round = 0; round < 2; ++round) {
    for (int call = 0; call < 5; ++call) step();
    block.self_attn.in_proj_weight *= 2;
    EXPECT_REFUSED(step(), "the weights have changed");
    cache.clear();
  }
  EXPECT_CLOSE(step(), block(x, patterns::causal(1)));
  fails = true;
  EXPECT_REFUSED(block(x, causal, &cache), "[7]");
  EXPECT_CLOSE(cache.positions(1), indices({1}));
}

TEST_P(FixedCache, AGraphHoldsNothingThatOnlyTheHostKnows) {
  if (device().is_cpu()) return;
  const NoGrad no_grad;
  const Text text(1, device());
  const Pattern causal = patterns::causal(20);
  const auto run = [&](const std::function<void(nn::KVCache&)>& inside,
                       const std::function<void(nn::KVCache&)>& between) {
    nn::KVCache cache(20, device());
    CapturedStep step(device(), [&] { return inside(cache), text.feed(attending(cache, causal), 0, 1); });
    for (int call = 0; call < 5; ++call) step();
    between(cache), step();
  };
  const auto nothing = [](nn::KVCache& /*cache*/) {};
  EXPECT_NO_THROW(run(nothing, nothing));
  EXPECT_REFUSED(run(&nn::KVCache::size, nothing), "size()", "CapturedStep");
  EXPECT_REFUSED(run(&nn::KVCache::clear, nothing), "CapturedStep");
  EXPECT_REFUSED(run(nothing, [](nn::KVCache& cache) { cache = nn::KVCache(20, device()); }), "replaced");
  EXPECT_REFUSED(run(nothing, [](nn::KVCache& cache) { cache.clear(), cache.append(ones({1, 3}, device())); }),
                 "another shape");
}

}  // namespace
}  // namespace lacuna::test
