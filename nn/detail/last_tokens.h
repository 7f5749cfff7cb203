#pragma once

#include "lacuna/nn/transformer.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

// The checks that the learned kinds of sparse attention share.

namespace lacuna::detail {

inline void require_last_tokens(const Tensor& q, const Tensor& k) {
  require_float(q, "q");
  require_alike(q, "q", k, "k");
  const bool fits = q.dim() >= 3 && k.dim() == q.dim() && leading(q.shape(), 3) == leading(k.shape(), 3) &&
                    k.size(-3) > 0 && q.size(-3) % k.size(-3) == 0 && q.size(-2) <= k.size(-2) &&
                    q.size(-1) == k.size(-1);
  require(
      fits,
      "q must be [..., H, M, D] for the last M of the tokens of k [..., Hk, N, D], where Hk divides H, but they are ",
      q.shape(), " and ", k.shape());
}

/// How many summaries the cache holds, of the `total` that the keys give.
inline std::int64_t summaries_in(const nn::KVCache* cache, std::int64_t total) {
  const std::int64_t kept = cache == nullptr ? 0 : cache->size();
  require(kept <= total, "the cache holds ", kept, " summaries, but the keys give only ", total,
          "; pass the keys of all the tokens so far, or clear() it");
  return kept;
}

}  // namespace lacuna::detail
