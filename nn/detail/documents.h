#pragma once

#include "lacuna/nn/detail/cache_update.h"
#include "lacuna/sparse/attention.h"
#include "lacuna/sparse/attention/choice/choose_blocks.h"

namespace lacuna::detail {

/// The keys among which a learned method may choose: for each query, a range that ends at it or before.
class Documents {
 public:
  /// For the last queries [..., H, M, D] of so many keys. Without a structure, all are one document.
  Documents(const AttentionStructure* within, const Tensor& q, int64_t keys);

  /// Absent if it is known that all are one document.
  const std::optional<Selection>& ranges() const { return ranges_; }
  /// These are [M], or [..., 1, M].
  Tensor begins() const;
  Tensor ends() const;

  /// For each query, the spans of its document that have ended, or the last `most` of them. They are numbered as those
  /// of aligned() tokens.
  Selection finished(Spans spans, int64_t most = INT32_MAX) const;

  /// Tokens [..., Hk, N, D], with each document moved back to a multiple of `step`. It loses its last, short step.
  Tensor aligned(const Tensor& tokens, int64_t step) const;
  /// Attention to blocks that were chosen within ranges().
  Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const Selection& chosen) const;

 private:
  Tensor bound(const Selection& ranges, int which) const;

  int64_t rows_, keys_;
  TensorOptions whole_;
  std::optional<Selection> ranges_;
};

}  // namespace lacuna::detail
