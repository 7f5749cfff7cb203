#pragma once

#include "lacuna/sparse/attention/cuda/linked.cuh"
#include "lacuna/sparse/attention/cuda/tiles/bands_and_fragments.cuh"

namespace lacuna::detail::cuda {

/// Where a score function reads a table by the offset between two tokens, the position is a query's share plus a key's.
/// A thread finds those of its two rows once, and the lanes of a warp share out the columns of each tile.
template <int kTile, bool kOwnsKeys>
class PositionShares {
 public:
  __device__ void find_own(const AttentionProblem& p, const Band<kTile>& band) {
    for (int half = 0; half < 2; ++half) find(p, band.head, band.row(half), kOwnsKeys, own_[half]);
  }

  __device__ void find_streamed(const AttentionProblem& p, const Head& head, int left) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      find(p, head, left + turn * kWarp + static_cast<int>(threadIdx.x % kWarp), !kOwnsKeys, streamed_[turn]);
  }

  /// Those of a thread's two rows and four columns in one square.
  struct OfSquare {
    LinkedShares rows[2], columns[4];
  };

  /// The whole warp must call it.
  __device__ OfSquare of_square(int column) const {
    OfSquare found{{own_[0], own_[1]}};
#pragma unroll
    for (int i = 0; i < 4 * kLinkedShares; ++i) {
      const int read = i / 4, lane = column % kWarp + Fragment<16>::first_column() + i % 4 / 2 * 8 + i % 2;
      if (read < share_count())
        found.columns[i % 4].of_read[read] = __shfl_sync(kWholeWarp, streamed_[column / kWarp].of_read[read], lane);
    }
    return found;
  }

 private:
  static_assert(sizeof(LinkedShares) == kLinkedShares * sizeof(unsigned));
  static constexpr int kTurns = (kTile + kWarp - 1) / kWarp;

  __device__ static void find(const AttentionProblem& p, const Head& head, int64_t row, bool is_key, LinkedShares& to) {
    if constexpr (kIsLinked) {
      row = min(static_cast<int>(row), static_cast<int>((is_key ? p.k : p.q).rows) - 1);
      linked_shares(kUsesScore, words_of(p), linked_pair(head, row, row, true, false), is_key, to.of_read);
    }
  }

  LinkedShares own_[2] = {}, streamed_[kTurns] = {};
};

}  // namespace lacuna::detail::cuda
