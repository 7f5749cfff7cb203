#include "lacuna/nn/dsa.h"

#include <cmath>

#include "lacuna/engine/modes.h"
#include "lacuna/nn/detail/cache_update.h"
#include "lacuna/nn/detail/documents.h"
#include "lacuna/nn/detail/last_tokens.h"
#include "lacuna/nn/rotary.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/activations.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/softmax.h"
#include "lacuna/sparse/attention/choice/indexer_loss.h"
#include "lacuna/sparse/pattern/selection_impl.h"

namespace lacuna::nn {

using namespace detail;

namespace {

int64_t checked_query_width(const DSAIndexerOptions& options) {
  const OpScope scope("DSAIndexer");
  require(options.keys > 0 && options.heads > 0 && options.head_width > 0,
          "keys, heads and head_width must be at least 1, but they are ", options.keys, ", ", options.heads, " and ",
          options.head_width);
  require(options.rotary_width >= 0 && options.rotary_width <= options.head_width && options.rotary_width % 2 == 0,
          "rotary_width must be even, and from 0 to the head_width of ", options.head_width, ", not ",
          options.rotary_width);
  return int64_t{options.heads} * options.head_width;
}

/// [..., H, M, D] as [B, H, M, D].
Tensor in_one_batch(const Tensor& x) {
  return reshape(x, {leading(x.shape(), 3).numel(), x.size(-3), x.size(-2), x.size(-1)});
}

/// [B, H, M, M], of q [B, H, M, D] with k [B, Hk, M, D].
Tensor all_products(const Tensor& q, const Tensor& k) {
  const Tensor grouped = reshape(widened(q), {k.size(0), k.size(1), q.size(1) / k.size(1) * q.size(2), q.size(3)});
  return reshape(matmul(grouped, transpose(widened(k), 2, 3)), concatenated(leading(q.shape(), 1), k.size(2)));
}

/// As indexer_losses(), over the pairs that each token `sees` [B, M, M].
Tensor dense_losses(const IndexerHeads& indexer, const Tensor& q, const Tensor& k, const Tensor& sees) {
  const auto hidden_pairs = allow_anomalies();
  const Tensor products = all_products(widened(detach(q)) / std::sqrt(q.size(3)), detach(k));
  const Tensor target = mean(softmax(where(unsqueeze(sees, 1), products, -kInfinity<double>)), 1);
  const Tensor scores =
      sum(relu(all_products(indexer.queries, indexer.keys)) * unsqueeze(transpose(indexer.weights, 1, 2), -1), 1);
  const Tensor guess = log_softmax(where(sees, scores, -kInfinity<double>)), is_absent = eq(target, 0);
  return sum(target * (log(where(is_absent, 1, target)) - where(is_absent, 0, guess)), -1);
}

}  // namespace

DSAIndexer::DSAIndexer(int64_t width, DSAIndexerOptions options)
    : query(width, checked_query_width(options), {.bias = false}),
      key(width, options.head_width),
      head_weights(width, options.heads),
      options_(options) {
  add_module("query", query);
  add_module("key", key);
  add_module("head_weights", head_weights);
  if (options.key_norm) add_module("key_norm", key_norm.emplace(options.head_width));
}

IndexerHeads DSAIndexer::project(const Tensor& x, int64_t first) const {
  const int64_t samples = leading(x.shape(), 2).numel(), tokens = x.size(-2), width = options_.head_width;
  Tensor queries = transpose(reshape(query(x), {samples, tokens, options_.heads, width}), 1, 2);
  Tensor keys = reshape(key_norm ? (*key_norm)(key(x)) : key(x), {samples, 1, tokens, width});
  if (options_.rotary_width > 0) {
    const Rotary rotary(arange(first, first + tokens, 1, {DType::i64, x.device()}), options_.rotary_width);
    queries = rotary(queries), keys = rotary(keys);
  }
  return {queries, keys, reshape(widened(head_weights(x)) / std::sqrt(width), {samples, tokens, options_.heads})};
}

Selection DSAIndexer::choose(const TensorArg& x, const AttentionStructure* within, KVCache* cache) const {
  const OpScope scope("DSAIndexer", x);
  require_float(x, "x");
  require(x.dim() >= 2, "x must be [..., tokens, width], not ", x.shape());
  const NoGrad no_gradient_through_the_choice;
  const CacheUpdate update(cache);
  const IndexerHeads own = project(x, cache != nullptr && options_.rotary_width > 0 ? cache->size() : 0);
  const Shape batch = leading(x.shape(), 2), one_head(x.size(-2), options_.head_width);
  const Tensor q = reshape(own.queries, concatenated(concatenated(batch, options_.heads), one_head));
  const Tensor keys = update.tokens(
      reshape(own.keys, concatenated(batch, one_head)),
      {key.weight, key.bias, key_norm ? key_norm->weight : Tensor(), key_norm ? key_norm->bias : Tensor()});
  const auto score = [&](const Tensor& product, const AttentionPair& at) {
    return take(own.weights, {at.batch, at.query, at.head}) * relu(product);
  };
  return choose_blocks(q, unsqueeze(keys, -3), keys.size(-2), options_.keys,
                       {.causal = true, .heads = options_.heads, .score = score},
                       {Documents(within, q, keys.size(-2)).ranges()});
}

Selection DSAIndexer::operator()(const TensorArg& x, KVCache* cache) const { return choose(x, nullptr, cache); }

Selection DSAIndexer::operator()(const TensorArg& x, const AttentionStructure& within, KVCache* cache) const {
  return choose(x, &within, cache);
}

Tensor DSAIndexer::loss(const TensorArg& x, const Tensor& q, const Tensor& k, const std::optional<Selection>& chosen,
                        LossOptions options) const {
  const OpScope scope("DSAIndexer::loss", x);
  require_last_tokens(q, k);
  require_alike(q, "q", x, "x");
  const int64_t tokens = k.size(-2);
  const Shape batch = leading(q.shape(), 3);
  require(q.size(-2) == tokens && leading(x.shape(), 1) == concatenated(batch, tokens), "x ", x.shape(), ", q ",
          q.shape(), " and k ", k.shape(), " must hold the same tokens");
  const IndexerHeads own = project(detach(x), 0);
  Tensor each;
  if (chosen && !chosen->impl().is_ranges) {
    const SelectionImpl& lists = chosen->impl();
    require(lists.keys == tokens && lists.options.block_size == 1 && lists.options.causal &&
                lists.given.device() == x.device() &&
                leading(lists.given.shape(), 1) == concatenated(batch, {1, tokens}),
            "chosen must be what the indexer returned for x ", x.shape());
    each = indexer_losses(own, q, k, reshaped(lists.given, {batch.numel(), tokens, lists.given.size(-1)}));
  } else {
    const AttentionStructure within = chosen ? AttentionStructure(*chosen) : EveryPair();
    const Documents documents(chosen ? &within : nullptr, q, tokens);
    const auto by_query = [&](const Tensor& bounds) {
      return reshape(expand(bounds, concatenated(batch, {1, tokens})), {batch.numel(), tokens, 1});
    };
    const Tensor keys = arange(tokens, {DType::i64, x.device()});
    each = dense_losses(own, in_one_batch(q), in_one_batch(k),
                        (keys >= by_query(documents.begins())) & (keys < by_query(documents.ends())));
  }
  each = reshape(each, concatenated(batch, tokens));
  return options.reduction == Reduction::none ? each : options.reduction == Reduction::sum ? sum(each) : mean(each);
}

}  // namespace lacuna::nn
