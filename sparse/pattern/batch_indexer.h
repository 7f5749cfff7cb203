#pragma once

#include <algorithm>
#include <cstdint>

#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/shape.h"

namespace lacuna::detail {

/// Turns a row-major position in a batch into one in a smaller batch that broadcasts to it.
class BatchIndexer {
 public:
  BatchIndexer() = default;
  BatchIndexer(const Shape& own, const Shape& whole) {
    int64_t stride = 1;
    for (int dim = -1; dim >= -static_cast<int>(whole.size()); --dim) {
      if (whole[dim] == 1) continue;
      const bool varies = -dim <= static_cast<int>(own.size()) && own[dim] != 1;
      repeats_ = repeats_ || !varies;
      if (rank_ > 0 && varies == (strides_[rank_ - 1] != 0)) {
        sizes_[rank_ - 1] *= whole[dim];
      } else {
        sizes_[rank_] = whole[dim];
        strides_[rank_++] = varies ? stride : 0;
      }
      if (varies) stride *= whole[dim];
    }
    count_ = stride;
    while (rank_ > 0 && strides_[rank_ - 1] == 0) --rank_;
  }

  LACUNA_HOST_DEVICE int64_t operator()(int64_t position) const {
    int64_t own = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int dim = 0; dim < rank_; ++dim) {
      const int64_t rest = position / sizes_[dim];
      own += (position - rest * sizes_[dim]) * strides_[dim];
      position = rest;
    }
    return own;
  }

  /// The first position that gives this one.
  LACUNA_HOST_DEVICE int64_t first_with(int64_t own) const {
    int64_t position = 0;
    for (int dim = rank_ - 1; dim >= 0; --dim)
      position = position * sizes_[dim] + (strides_[dim] == 0 ? 0 : own / strides_[dim] % sizes_[dim]);
    return position;
  }

  /// Whether several positions give the same one.
  bool repeats() const { return repeats_; }
  /// How many different ones there are.
  int64_t count() const { return count_; }
  /// Positions come in aligned stretches of this length that give no repeat.
  int64_t stretch() const { return rank_ > 0 && strides_[0] != 0 ? sizes_[0] : 1; }

  /// How many stretches in a row give the same ones.
  int64_t repeat() const { return std::max<int64_t>(sizes_[strides_[0] != 0 ? 1 : 0], 1); }

 private:
  // Innermost first, with neighbours merged that both vary or both broadcast.
  int64_t sizes_[kMaxRank] = {};
  int64_t strides_[kMaxRank] = {};
  int64_t count_ = 1;
  int rank_ = 0;
  bool repeats_ = false;
};

}  // namespace lacuna::detail
