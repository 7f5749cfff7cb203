#pragma once

#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

// The check that the learned kinds of sparse attention share.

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

}  // namespace lacuna::detail
