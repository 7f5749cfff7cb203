// Causal layers see no later token, and their caches never change a result.

#include <algorithm>

#include "lacuna/nn/detail/cache_update.h"
#include "lacuna/sparse/attention/route/control.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(Decoding);

int64_t below(int64_t end) { return randint(0, end, {}).item<int64_t>(); }

/// Some tokens' inputs to a layer of 4 heads, and 2 key heads.
struct Tokens {
  static Tokens random(int64_t count, TensorOptions options, int64_t batch = 2) {
    return {randn({batch, count, 5}, options), randn({batch, 4, count, 8}, options),
            randn({batch, 2, count, 8}, options), randn({batch, 2, count, 8}, options)};
  }
  Tokens map(const std::function<Tensor(const Tensor&)>& f) const { return {f(x), f(q), f(k), f(v)}; }
  Tokens part(int64_t begin, int64_t end) const {
    return map([&](const Tensor& all) { return slice(all, -2, begin, end); });
  }
  Tokens then(const Tokens& more) const {
    return {cat({x, more.x}, -2), cat({q, more.q}, -2), cat({k, more.k}, -2), cat({v, more.v}, -2)};
  }

  Tensor x, q, k, v;
};

/// MoBA, NSA and DSA side by side, and the caches with which they decode.
struct Methods {
  explicit Methods(int block, TensorOptions options)
      : moba({block, 3}), nsa(5, 4, 8, {block, block / 2, block, 4, 5}), indexer(5, {.keys = 6, .heads = 16}) {
    for (nn::Module* module : std::initializer_list<nn::Module*>{&nsa, &indexer})
      module->to(options.device), module->to(options.dtype);
  }

  Tensor whole(const Tokens& all) const {
    const auto& [x, q, k, v] = all;
    return stack({moba(q, k, v), nsa(x, q, k, v), attention(q, k, v, indexer(x))});
  }
  /// The pairs that each method chooses for the first tokens.
  Tensor choices(const Tokens& all, int64_t first) const {
    const int64_t count = all.x.size(-2);
    const auto pairs = [&](const Selection& chosen) {
      return to_dense(slice(to_pattern(chosen, count, count), -2, 0, first));
    };
    return cat({pairs(moba.select(all.q, all.k)), pairs(nsa.select(all.q, all.k)), pairs(indexer(all.x))}, 1);
  }
  Tensor decode(const Tokens& fresh) {
    const Tensor k = keys.append(fresh.k), v = values.append(fresh.v);
    return stack({moba(fresh.q, k, v, &means), nsa(fresh.x, fresh.q, k, v, &compressed),
                  attention(fresh.q, k, v, indexer(fresh.x, &index_keys))});
  }
  /// Appends tokens that MoBA and NSA are not shown.
  void skip(const Tokens& fresh) { keys.append(fresh.k), values.append(fresh.v), indexer(fresh.x, &index_keys); }
  void truncate(int64_t size) { keys.truncate(size), values.truncate(size), index_keys.truncate(size); }

  nn::MoBA moba;
  nn::NSA nsa;
  nn::DSAIndexer indexer;
  nn::KVCache keys, values, index_keys, means, compressed;
};

TEST_P(Decoding, LaterTokensChangeNothing) {
  manual_seed(1);
  const NoGrad no_grad;
  for (int trial = 0; trial < 12; ++trial) {
    const TensorOptions options(trial % 2 == 0 ? DType::f32 : DType::f64, device());
    const Methods methods(2 << below(3), options);
    const int64_t count = 2 + below(70), past = 1 + below(count - 1);
    const Tokens all = Tokens::random(count, options), others = Tokens::random(count - past, options);
    const Tensor expected = slice(methods.whole(all), -2, 0, past);
    for (const double factor : {1.0, 1e30, kInf, kNaN}) {
      SCOPED_TRACE(printed("trial ", trial, ": ", past, " of ", count, " tokens, then others times ", factor));
      const Tokens changed = all.part(0, past).then(others.map([&](const Tensor& x) { return x * factor; }));
      EXPECT_TRUE(equal(methods.choices(changed, past), methods.choices(all, past)));
      EXPECT_CLOSE(slice(methods.whole(changed), -2, 0, past), expected);
    }
  }
}

TEST_P(Decoding, RandomTruncationsGiveTheUncachedResult) {
  manual_seed(2);
  const NoGrad no_grad;
  const TensorOptions options(DType::f64, device());
  for (const int block : {2, 4, 8}) {
    Methods methods(block, options);
    Tokens all = Tokens::random(0, options);
    for (int step = 0; step < 24; ++step) {
      const int64_t kept = std::max<int64_t>(methods.keys.size() - below(2) * below(14), 0);
      methods.truncate(kept);
      const Tokens fresh = Tokens::random(1 + below(2) * below(12), options);
      all = all.part(0, kept).then(fresh);
      if (below(4) == 0) {
        methods.skip(fresh);
        continue;
      }
      EXPECT_CLOSE(methods.decode(fresh), slice(methods.whole(all), -2, kept, all.x.size(-2)))
          << "blocks of " << block << ", step " << step;
    }
  }
}

TEST_P(Decoding, MoBAForgetsTheMeansOfTruncatedKeys) {
  manual_seed(3);
  const NoGrad no_grad;
  const nn::MoBA moba({4, 2});
  const Tokens first = Tokens::random(10, device()), second = Tokens::random(15, device());
  nn::KVCache keys, values, means;
  for (int t = 0; t < 10; ++t) {
    const Tokens one = first.part(t, t + 1);
    moba(one.q, keys.append(one.k), values.append(one.v), &means);
  }
  keys.truncate(7), values.truncate(7);
  const Tensor k = keys.append(second.k), v = values.append(second.v);
  EXPECT_CLOSE(moba(second.q, k, v, &means), moba(second.q, k, v));
}

TEST_P(Decoding, SummariesFollowTheirTokensAndWeights) {
  manual_seed(4);
  const NoGrad no_grad;
  Methods methods(4, device());
  Tokens all = Tokens::random(30, device());
  const auto expect_uncached = [&](const char* change) {
    const auto& [x, q, k, v] = all;
    EXPECT_CLOSE(methods.moba(q, k, v, &methods.means), methods.moba(q, k, v)) << change;
    EXPECT_CLOSE(methods.nsa(x, q, k, v, &methods.compressed), methods.nsa(x, q, k, v)) << change;
  };
  expect_uncached("none");
  all = Tokens::random(30, device(), 3);
  expect_uncached("a larger batch");
  all.k = methods.keys.append(index_select(all.k, 0, indices({2, 0, 0})));
  expect_uncached("reordered samples");
  copy_(all.k, randn_like(all.k));
  expect_uncached("keys written in place");
  copy_(all.v, randn_like(all.v));
  expect_uncached("values written in place");
  copy_(methods.nsa.compress_values.weight, randn_like(methods.nsa.compress_values.weight));
  expect_uncached("other weights");
  const Tokens longer = all;
  all = longer.part(0, 20);
  expect_uncached("fewer tokens");
  all = longer.part(3, 30);
  expect_uncached("a window that slides");
  const nn::MoBA coarser({6, 2});
  EXPECT_CLOSE(coarser(all.q, all.k, all.v, &methods.means), coarser(all.q, all.k, all.v));
  EXPECT_REFUSED(coarser(all.q, all.k, all.v, &methods.keys), "a cache of its own");
}

TEST_P(Decoding, OnlyTheSummariesOfChangedTokensAreComputed) {
  const NoGrad no_grad;
  nn::KVCache projected, summaries;
  // As a layer has them: the second halves of tokens [2, count, 12], as 3 heads.
  const auto first_computed = [&](int64_t count) {
    const Tensor all = projected.append(zeros({2, count, 12}, device()));
    const Tensor keys = transpose(reshape(slice(all, -1, 6, 12), {2, -1, 3, 2}), 1, 2);
    int64_t found = -1;
    detail::CacheUpdate(&summaries).summaries({keys}, {}, {4, 4}, [&](int64_t first) {
      found = first;
      return zeros({keys.size(-2) / 4 - first, 1}, device());
    });
    return found;
  };
  EXPECT_EQ(first_computed(21), 0);
  EXPECT_EQ(first_computed(4), 5);
  projected.truncate(16);
  EXPECT_EQ(first_computed(9), 4);
  projected.truncate(15);
  projected.append(zeros({2, 8, 12}, device()));
  projected.truncate(22);
  EXPECT_EQ(first_computed(3), 3);
  EXPECT_EQ(first_computed(1), 6);
}

TEST_P(Decoding, TokensFromOtherWeightsAreRefused) {
  const NoGrad no_grad;
  Methods methods(4, device());
  const Tokens one = Tokens::random(1, device());
  methods.decode(Tokens::random(9, device()));
  methods.keys.truncate(5), methods.values.truncate(5);
  EXPECT_REFUSED(methods.decode(one), "chosen among 10 keys, but there are 6");
  fill_(methods.indexer.key.bias, 1);
  EXPECT_REFUSED(methods.indexer(one.x, &methods.index_keys), "the weights have changed");

  nn::TransformerBlock block(5, 1), other(5, 1);
  block.to(device()), other.to(device());
  nn::KVCache cache;
  block(one.x, patterns::full(1, 1), &cache);
  EXPECT_REFUSED(other(one.x, patterns::full(1, 2), &cache), "another layer");
  block.load(other.state_dict());
  EXPECT_REFUSED(block(one.x, patterns::full(1, 2), &cache), "the weights have changed");
  cache.clear();
  EXPECT_CLOSE(block(one.x, patterns::full(1, 1), &cache), other(one.x, patterns::full(1, 1)));
}

TEST_P(Decoding, ARefusedCallLeavesTheCacheOfALearnedMethod) {
  manual_seed(5);
  const NoGrad no_grad;
  Methods methods(4, device());
  const Tokens all = Tokens::random(40, device()), rest = all.part(9, 40);
  methods.decode(all.part(0, 9));
  const auto sizes = [&] { return Shape(methods.means.size(), methods.compressed.size(), methods.index_keys.size()); };
  const Shape before = sizes();
  EXPECT_REFUSED(methods.moba(all.q, all.k, rest.v, &methods.means), "the same tokens");
  EXPECT_REFUSED(methods.indexer(slice(rest.x, 0, 0, 1), &methods.index_keys), "another shape");
  {
    const detail::RouteControl impossible(detail::Route{.tile = 16, .mixed = 1, .one_pass = 1, .splits = 7});
    EXPECT_REFUSED(methods.nsa(all.x, all.q, all.k, all.v, &methods.compressed), "route");
  }
  EXPECT_EQ(sizes(), before);
  EXPECT_CLOSE(methods.decode(rest), slice(methods.whole(all), -2, 9, 40));
}

TEST_P(Decoding, AnIndexerThatRunsOutOfMemoryLeavesItsCache) {
  const NoGrad no_grad;
  nn::DSAIndexer indexer(5, {.keys = INT32_MAX});
  indexer.to(device());
  nn::KVCache cache;
  EXPECT_REFUSED(indexer(ones({64, 64, 5}, device()), &cache), "memory");
  EXPECT_EQ(cache.size(), 0);
}

TEST_P(Decoding, ARefusedCallLeavesTheCacheOfABlock) {
  const NoGrad no_grad;
  bool fails = false;
  const auto activation = [&](const Tensor& x) { return fails ? reshape(x, {7}) : x; };
  nn::TransformerBlock block(8, 2, {.activation = activation});
  block.to(device());
  const Tensor x = randn({2, 12, 8}, device()), rest = slice(x, 1, 3, 12);
  nn::KVCache cache;
  block(slice(x, 1, 0, 3), patterns::causal(3), &cache);
  EXPECT_REFUSED(block.self_attn(-rest, patterns::causal(9), &cache), "[9, 12]");
  fails = true;
  EXPECT_REFUSED(block(-rest, patterns::rectangular::causal(9, 12), &cache), "[7]");
  fails = false;
  EXPECT_EQ(cache.size(), 3);
  EXPECT_CLOSE(block(rest, patterns::rectangular::causal(9, 12), &cache),
               slice(block(x, patterns::causal(12)), 1, 3, 12));
}

TEST_P(Decoding, OverwrittenKeysGiveNoGradient) {
  nn::KVCache cache;
  const auto append = [&](double value) {
    const NoGrad no_grad;
    return cache.append(full({2, 1}, value, device()));
  };
  const Tensor weight = learnable({1}), keys = append(3);
  cache.truncate(1);
  const Tensor loss = sum(weight * keys);
  append(4);
  EXPECT_REFUSED(backward(loss), "changed");
}

TEST_P(Decoding, PositionsForEachSampleAreNotTakenForHeads) {
  const Tensor x = randn({2, 2, 3, 4}, device()), positions = reshape(indices({0, 1, 2, 5, 6, 7}), {2, 3});
  EXPECT_REFUSED(nn::Rotary(positions, 4)(x), "[2, 3]", "unsqueeze");
  EXPECT_REFUSED(nn::Rotary(unsqueeze(positions, 1), 4)(unsqueeze(x, 1)), "[2, 1, 3]", "unsqueeze");
  EXPECT_CLOSE(nn::Rotary(unsqueeze(positions, 1), 4)(x),
               stack({nn::Rotary(positions[0], 4)(x[0]), nn::Rotary(positions[1], 4)(x[1])}));
}

}  // namespace
}  // namespace lacuna::test
