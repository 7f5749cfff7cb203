#include "lacuna/nn/moba.h"

#include "lacuna/engine/modes.h"
#include "lacuna/nn/detail/cache_update.h"
#include "lacuna/nn/detail/documents.h"
#include "lacuna/nn/detail/last_tokens.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/views.h"

namespace lacuna::nn {

using namespace detail;

MoBA::MoBA(MoBAOptions options) : options_(options) {
  const OpScope scope("MoBA");
  require(options.block_size > 0 && options.blocks > 0, "block_size and blocks must be at least 1, but they are ",
          options.block_size, " and ", options.blocks);
}

Selection MoBA::choose(const Tensor& q, const Tensor& k, const Documents& documents, KVCache* cache) const {
  const NoGrad no_gradient_through_the_choice;
  const int size = options_.block_size;
  const int64_t keys = k.size(-2), finished = keys / size;
  const CacheUpdate update(documents.ranges() ? nullptr : cache);
  Tensor means = update.summaries({k}, {}, {size, size}, [&](int64_t first) {
    const Shape in_blocks = concatenated(leading(k.shape(), 2), {finished - first, size, k.size(-1)});
    return mean(reshape(slice(documents.aligned(k, size), -2, first * size, finished * size), in_blocks), -2);
  });
  // Only its own tokens see an unfinished block, and they take it whatever its score.
  if (keys % size != 0) means = pad(means, {0, 0, 0, 1});
  return choose_blocks(q, means, keys, options_.blocks, {.block_size = size, .causal = true, .last = 1},
                       {documents.ranges()});
}

Selection MoBA::select(const TensorArg& q, const Tensor& k, KVCache* cache) const {
  const OpScope scope("MoBA", q);
  require_last_tokens(q, k);
  return choose(q, k, {nullptr, q, k.size(-2)}, cache);
}

Tensor MoBA::attend(const TensorArg& q, const Tensor& k, const Tensor& v, const AttentionStructure* within,
                    KVCache* cache) const {
  const OpScope scope("MoBA", q);
  require_last_tokens(q, k);
  require_alike(q, "q", v, "v");
  require(leading(v.shape(), 1) == leading(k.shape(), 1), "k ", k.shape(), " and v ", v.shape(),
          " must hold the same tokens");
  const Documents documents(within, q, k.size(-2));
  const CacheUpdate undone_if_attention_throws(cache);
  return documents.attend(q, k, v, choose(q, k, documents, cache));
}

Tensor MoBA::operator()(const TensorArg& q, const Tensor& k, const Tensor& v, KVCache* cache) const {
  return attend(q, k, v, nullptr, cache);
}

Tensor MoBA::operator()(const TensorArg& q, const Tensor& k, const Tensor& v, const AttentionStructure& within,
                        KVCache* cache) const {
  return attend(q, k, v, &within, cache);
}

}  // namespace lacuna::nn
