#include "lacuna/nn/dsa.h"

#include <cmath>

#include "lacuna/engine/modes.h"
#include "lacuna/nn/detail/cache_update.h"
#include "lacuna/nn/detail/last_tokens.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/activations.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/softmax.h"
#include "lacuna/ops/views.h"
#include "lacuna/ops/where.h"
#include "lacuna/sparse/pattern/selection_impl.h"
#include "lacuna/sparse/top_blocks.h"

namespace lacuna::nn {

using namespace detail;

namespace {

int64_t checked_query_width(const DSAIndexerOptions& options) {
  const OpScope scope("DSAIndexer");
  require(options.keys > 0 && options.heads > 0 && options.head_width > 0,
          "keys, heads and head_width must be at least 1, but they are ", options.keys, ", ", options.heads, " and ",
          options.head_width);
  return int64_t{options.heads} * options.head_width;
}

/// Scaled products [..., Hk, M, G, keys] of q [..., Hk, M, G, D] with k [..., Hk, N, D], or with its chosen rows.
Tensor products(const Tensor& q, const Tensor& k, const Tensor& chosen) {
  const Tensor scaled = widened(q) / std::sqrt(q.size(-1));
  if (!chosen.defined())
    return reshape(matmul(flatten(scaled, -3, -2), transpose(widened(k), -2, -1)),
                   concatenated(leading(q.shape(), 1), k.size(-2)));
  const Shape heads = leading(k.shape(), 2);
  const Tensor firsts = reshape(arange(heads.numel(), {DType::i64, k.device()}) * static_cast<double>(k.size(-2)),
                                concatenated(heads, {1, 1}));
  return matmul(scaled, transpose(embedding(firsts + chosen, flatten(widened(k), 0, -2)), -2, -1));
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
}

Tensor DSAIndexer::scores(const Tensor& x, const Tensor& keys, const Tensor& chosen) const {
  const Tensor queries =
      reshape(query(x), concatenated(leading(x.shape(), 2), {1, x.size(-2), options_.heads, options_.head_width}));
  const Tensor weights = unsqueeze(unsqueeze(widened(head_weights(x)), -3), -2);
  return squeeze(matmul(weights, relu(products(queries, unsqueeze(keys, -3), chosen))), -2);
}

Selection DSAIndexer::operator()(const TensorArg& x, KVCache* cache) const {
  const OpScope scope("DSAIndexer", x);
  require_float(x, "x");
  require(x.dim() >= 2, "x must be [..., tokens, width], not ", x.shape());
  const NoGrad no_gradient_through_the_choice;
  const CacheUpdate update(cache);
  const Tensor keys = update.tokens(key(x), {key.weight, key.bias});
  const auto score = [&](int64_t begin, int64_t end, int64_t seen) {
    return scores(slice(x, -2, begin, end), slice(keys, -2, 0, seen), {});
  };
  return top_blocks(x, score, keys.size(-2), options_.keys, {.causal = true});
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
  const auto hidden_pairs = allow_anomalies();
  Tensor sees, rows;
  if (chosen) {
    const SelectionImpl& lists = chosen->impl();
    require(lists.keys == tokens && lists.options.block_size == 1 && lists.options.causal &&
                leading(lists.given.shape(), 1) == concatenated(batch, {1, tokens}),
            "chosen must be what the indexer returned for x ", x.shape());
    sees = ne(lists.given, -1), rows = where(sees, lists.given, 0);
  } else {
    const Tensor positions = arange(tokens, {DType::i64, x.device()});
    sees = positions <= unsqueeze(positions, -1);
  }
  const Tensor grouped =
      reshape(detach(q), concatenated(leading(k.shape(), 2), {q.size(-3) / k.size(-3), tokens, q.size(-1)}));
  const Tensor weights =
      softmax(where(unsqueeze(sees, -2), products(transpose(grouped, -3, -2), detach(k), rows), -kInfinity<double>));
  const Tensor target = unsqueeze(mean(weights, {-4, -2}), -3);
  const Tensor guess = log_softmax(where(sees, scores(detach(x), key(detach(x)), rows), -kInfinity<double>));
  const Tensor is_absent = eq(target, 0);
  const Tensor each = squeeze(sum(target * (log(where(is_absent, 1, target)) - where(is_absent, 0, guess)), -1), -2);
  return options.reduction == Reduction::none ? each : options.reduction == Reduction::sum ? sum(each) : mean(each);
}

}  // namespace lacuna::nn
