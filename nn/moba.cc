#include "lacuna/nn/moba.h"

#include "lacuna/engine/modes.h"
#include "lacuna/nn/detail/cache_update.h"
#include "lacuna/nn/detail/last_tokens.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/top_blocks.h"

namespace lacuna::nn {

using namespace detail;

MoBA::MoBA(MoBAOptions options) : options_(options) {
  const OpScope scope("MoBA");
  require(options.block_size > 0 && options.blocks > 0, "block_size and blocks must be at least 1, but they are ",
          options.block_size, " and ", options.blocks);
}

Selection MoBA::select(const TensorArg& q, const Tensor& k, KVCache* cache) const {
  const OpScope scope("MoBA", q);
  require_last_tokens(q, k);
  const NoGrad no_gradient_through_the_choice;
  const int size = options_.block_size;
  const int64_t keys = k.size(-2), finished = keys / size;
  const CacheUpdate update(cache);
  Tensor means = update.summaries({k}, {}, {size, size}, [&](int64_t first) {
    const Shape in_blocks = concatenated(leading(k.shape(), 2), {finished - first, size, k.size(-1)});
    return mean(reshape(slice(k, -2, first * size, finished * size), in_blocks), -2);
  });
  // Only its own tokens see an unfinished block, and they take it whatever its score.
  if (keys % size != 0) means = pad(means, {0, 0, 0, 1});
  return top_blocks(q, means, keys, options_.blocks, {.block_size = size, .causal = true, .last = 1});
}

Tensor MoBA::operator()(const TensorArg& q, const Tensor& k, const Tensor& v, KVCache* cache) const {
  const OpScope scope("MoBA", q);
  const CacheUpdate undone_if_attention_throws(cache);
  return attention(q, k, v, select(q, k, cache));
}

}  // namespace lacuna::nn
