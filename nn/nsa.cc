#include "lacuna/nn/nsa.h"

#include <cmath>

#include "lacuna/nn/detail/cache_update.h"
#include "lacuna/nn/detail/documents.h"
#include "lacuna/nn/detail/last_tokens.h"
#include "lacuna/nn/init.h"
#include "lacuna/ops/activations.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/sparse/attention/kernels/choice.h"

namespace lacuna::nn {

using namespace detail;

namespace {

Tensor averaging_weight(int64_t head_width, const NSAOptions& options) {
  const OpScope scope("NSA");
  require(options.stride > 0 && options.length > 0 && options.block_size > 0 && options.length % options.stride == 0 &&
              options.block_size % options.stride == 0,
          "length ", options.length, " and block_size ", options.block_size, " must be positive multiples of stride ",
          options.stride);
  require(options.blocks >= 3 && options.window > 0, "blocks must be at least 3 and window at least 1, but they are ",
          options.blocks, " and ", options.window);
  require(int64_t{options.length} + options.block_size <= int64_t{BlockChoice::kMostTerms} * options.stride,
          "length and block_size together may be at most ", BlockChoice::kMostTerms, " strides, but they are ",
          options.length, " and ", options.block_size, " with a stride of ", options.stride);
  require(options.hidden_features >= 0, "hidden_features cannot be ", options.hidden_features);
  return cat(std::vector(options.length, eye(head_width)), 1) / options.length;
}

/// Between [..., heads, tokens, width] and the order in which a model keeps its heads, side by side for each token.
Tensor swapped(const Tensor& heads) { return transpose(heads, -3, -2); }

/// The queries for each branch. Their gradients are then added in one pass, not two.
std::vector<Tensor> three_of(const Tensor& q) {
  return record("three_of", std::vector{alias(q), alias(q), alias(q)}, {q}, {}, [](const RuleContext& c) {
    const std::vector parts{swapped(c.grads[0]), swapped(c.grads[1]), swapped(c.grads[2])};
    const auto total = [&] { return to(widened(parts[0]) + widened(parts[1]) + widened(parts[2]), c.grad.dtype()); };
    return std::vector{swapped(fuse_over(c.grad, total))};
  });
}

Spans spans_of(const NSAOptions& options) { return {options.length, options.stride}; }

}  // namespace

NSA::NSA(int64_t width, int64_t heads, int64_t head_width, NSAOptions options)
    : compress_keys(averaging_weight(head_width, options)),
      compress_values(averaging_weight(head_width, options)),
      gates(width, 3 * heads),
      options_(options) {
  add_module("compress_keys", compress_keys);
  add_module("compress_values", compress_values);
  add_module("gates", gates);
  if (options.hidden_features == 0) return;
  for (const auto& [name, mlp] : {std::pair("key_mlp", &key_mlp), std::pair("value_mlp", &value_mlp)}) {
    add_module(name, mlp->emplace(options.length * head_width, options.hidden_features, head_width));
    init::constant_((*mlp)->fc2.weight, 0), init::constant_((*mlp)->fc2.bias, 0);
  }
}

Tensor NSA::compress(const Linear& map, const std::optional<MLP>& mlp, const Tensor& tokens, int64_t first) const {
  const int64_t count = spans_of(options_).count_in(tokens.size(-2)) - first, stride = options_.stride;
  const Shape in_strides = concatenated(leading(tokens.shape(), 2), {count, stride * tokens.size(-1)});
  std::vector<Tensor> shifted;
  for (int64_t begin = first * stride; begin < first * stride + options_.length; begin += stride)
    shifted.push_back(reshape(slice(tokens, -2, begin, begin + count * stride), in_strides));
  const Tensor spans = cat(shifted, -1);
  return mlp ? map(spans) + (*mlp)(spans) : map(spans);
}

Selection NSA::choose(const Tensor& q, const Tensor& compressed_keys, const Tensor& log_sums, int64_t keys,
                      const Documents& documents) const {
  const Tensor shifts = reshaped(detach(log_sums), {leading(q.shape(), 3).numel(), q.size(-3), q.size(-2)});
  const auto weight = [&](const Tensor& product, const AttentionPair& at) {
    return exp(product * (1 / std::sqrt(q.size(-1))) - take(shifts, {at.batch, at.head, at.query}));
  };
  const auto group = static_cast<int>(q.size(-3) / compressed_keys.size(-3));
  return choose_blocks(
      q, compressed_keys, keys, options_.blocks,
      {.block_size = options_.block_size, .causal = true, .first = 1, .last = 2, .heads = group, .score = weight},
      {documents.ranges(), options_.length, options_.stride});
}

Selection NSA::select(const TensorArg& q, const Tensor& k) const {
  const OpScope scope("NSA", q);
  require_last_tokens(q, k);
  const NoGrad no_gradient_through_the_choice;
  const Documents one(nullptr, q, k.size(-2));
  const Tensor coarse_keys = compress(compress_keys, key_mlp, k, 0);
  return choose(q, coarse_keys, attention_with_lse(q, coarse_keys, coarse_keys, one.finished(spans_of(options_))).lse,
                k.size(-2), one);
}

Tensor NSA::attend(const TensorArg& x, const Tensor& q, const NSABranches& k, const NSABranches& v,
                   const AttentionStructure* within, KVCache* cache) const {
  const OpScope scope("NSA", x);
  require_last_tokens(q, k.compressed);
  require_alike(q, "q", x, "x");
  const Shape shape = k.compressed.shape();
  for (const Tensor& other : {k.selected, k.window, v.compressed, v.selected, v.window}) {
    require_alike(q, "q", other, "k and v");
    require(other.shape() == shape, "all the keys and values must have one shape, but there are ", shape, " and ",
            other.shape());
  }
  require(shape[-1] == compress_keys.weight.size(0) && 3 * q.size(-3) == gates.weight.size(0) &&
              x.shape() == concatenated(leading(q.shape(), 3), {q.size(-2), gates.weight.size(1)}),
          "x ", x.shape(), ", q ", q.shape(), " and k ", shape, " do not suit a width of ", gates.weight.size(1),
          " and ", gates.weight.size(0) / 3, " heads of ", compress_keys.weight.size(0));
  const Documents documents(within, q, shape[-2]);
  std::vector weights{compress_keys.weight, compress_values.weight};
  for (const std::optional<MLP>* mlp : {&key_mlp, &value_mlp}) {
    if (*mlp)
      weights.insert(weights.end(), {(*mlp)->fc1.weight, (*mlp)->fc1.bias, (*mlp)->fc2.weight, (*mlp)->fc2.bias});
  }
  const CacheUpdate update(documents.ranges() ? nullptr : cache);
  const std::vector<Tensor> both =
      unbind(update.summaries({k.compressed, v.compressed}, weights, spans_of(options_), [&](int64_t first) {
        return stack({compress(compress_keys, key_mlp, documents.aligned(k.compressed, options_.stride), first),
                      compress(compress_values, value_mlp, documents.aligned(v.compressed, options_.stride), first)});
      }));

  const std::vector<Tensor> queries = three_of(q);
  const AttentionResult coarse =
      attention_with_lse(queries[0], both[0], both[1], documents.finished(spans_of(options_)));
  const Tensor selected =
      documents.attend(queries[1], k.selected, v.selected, choose(q, both[0], coarse.lse, shape[-2], documents));
  const Tensor near = attention(queries[2], k.window, v.window, documents.finished({1, 1}, options_.window));

  const std::vector<Tensor> gate =
      split(reshape(gates(x), concatenated(leading(x.shape(), 1), {q.size(-3), 3})), 1, -1);
  const std::vector branches{swapped(coarse.out), swapped(selected), swapped(near)};
  return swapped(fuse_over(q, [&] {
    const auto gated = [&](int i) { return sigmoid(widened(gate[i])) * widened(branches[i]); };
    return to(gated(0) + gated(1) + gated(2), q.dtype());
  }));
}

Tensor NSA::operator()(const TensorArg& x, const Tensor& q, const NSABranches& k, const NSABranches& v,
                       KVCache* cache) const {
  return attend(x, q, k, v, nullptr, cache);
}

Tensor NSA::operator()(const TensorArg& x, const Tensor& q, const NSABranches& k, const NSABranches& v,
                       const AttentionStructure& within, KVCache* cache) const {
  return attend(x, q, k, v, &within, cache);
}

}  // namespace lacuna::nn
