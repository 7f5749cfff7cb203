#pragma once

#include "lacuna/ops/detail/sort_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"

// Two ways to keep the best of a query's blocks, whose scores come in order. Ties go to the block that came first.

namespace lacuna::detail::cuda {

/// For a few. Each lane of a team keeps the best of those that it has been offered, sorted in its registers.
template <class Real, int kLength, int kTeam>
class ShortList {
  using Rank = SortKey<Real>;

 public:
  __device__ ShortList() {
#pragma unroll
    for (int i = 0; i < kLength; ++i) ranks_[i] = sort_key(-kInfinity<Real>, false), blocks_[i] = -1;
  }

  __device__ void offer(Real score, int block) {
    const Rank rank = sort_key(score, false);
    if (rank <= ranks_[kLength - 1]) return;
#pragma unroll
    for (int i = kLength - 1; i >= 0; --i) {
      if (rank > ranks_[i]) ranks_[i] = rank, blocks_[i] = block;
      if (i > 0 && rank > ranks_[i - 1]) ranks_[i] = ranks_[i - 1], blocks_[i] = blocks_[i - 1];
    }
  }

  /// Removes the team's best, and returns it; -1 if there is none. The whole warp must call it, at most kLength times.
  __device__ int take_best() {
    const Rank rank = across_lanes(ranks_[0], [](Rank a, Rank b) { return max(a, b); }, kTeam);
    const int block =
        across_lanes(ranks_[0] == rank ? blocks_[0] : INT32_MAX, [](int a, int b) { return min(a, b); }, kTeam);
    if (block == blocks_[0]) {
#pragma unroll
      for (int i = 1; i < kLength; ++i) ranks_[i - 1] = ranks_[i], blocks_[i - 1] = blocks_[i];
    }
    return block;
  }

 private:
  Rank ranks_[kLength];
  int blocks_[kLength];
};

/// For many. A warp keeps in memory whatever beats a bar. When that has become too much, it raises the bar to just
/// below the score that the last of the wanted blocks has so far.
template <class Real>
class Sieve {
  using Rank = SortKey<Real>;
  static constexpr int kPerLane = 8;
  static constexpr int kHeld = 192 / sizeof(Real);  // So many of a lane's scores stay in registers while the bar rises.
  static constexpr Real kOut = -kInfinity<Real>;

 public:
  static constexpr int kBatch = kPerLane * kWarp;
  __host__ __device__ static int64_t room_for(int wanted) { return 2 * int64_t{wanted} + 2 * kBatch; }

  struct alignas(2 * sizeof(Real)) Candidate {
    Real score;
    int block;
  };
  struct State {
    Real bar = kOut;
    int kept = 0;
  };

  __device__ Sieve(void* rooms, int number, int wanted, State start)
      : state(start), wanted_(wanted), candidates_(static_cast<Candidate*>(rooms) + number * room_for(wanted)) {
    asm("" : "+l"(candidates_));  // Otherwise each store works the address out anew.
    __builtin_assume(__isGlobal(candidates_));
  }

  /// Each lane offers one, or -inf for none.
  __device__ void offer(Real score, int block) { keep(beats(score, state.bar), {score, block}); }

  /// Leaves room for another batch, or after the last just the wanted blocks.
  __device__ void sift(bool was_last) {
    if (state.kept <= (was_last ? wanted_ : room_for(wanted_) - kBatch)) return;
    __syncwarp();
    auto [above, ties] = raise_bar(was_last ? wanted_ : wanted_ + wanted_ / 8);
    const int earlier = state.kept;
    state.kept = 0;
#pragma unroll 1
    for (int done = 0; done < earlier; done += kBatch) {
      Candidate batch[kPerLane];
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) batch[i] = candidate(done + i * kWarp, earlier);
      __syncwarp();  // The lanes have read what they may now overwrite.
#pragma unroll
      for (const Candidate& own : batch) {
        const bool is_above = beats(own.score, above) && above == above,
                   is_tied = !is_above && beats(own.score, state.bar);
        const unsigned tied = __ballot_sync(kWholeWarp, is_tied);
        keep(is_above | (is_tied & (before_lane(tied) < ties)), own);
        ties -= __popc(tied);
      }
    }
  }

  __device__ void write(int64_t* list) const {
    __syncwarp();
#pragma unroll 4
    for (int at = lane(); at < state.kept; at += kWarp) list[at] = candidates_[at].block;
  }

  State state;

 private:
  /// What beats `above` stays, unless that is NaN, and so do the first `ties` of the others that beat the bar.
  struct Cut {
    Real above;
    int ties;
  };

  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static int before_lane(unsigned lanes) { return __popc(lanes & ((1U << lane()) - 1)); }
  __device__ static bool beats(Real score, Real bar) { return !(score <= bar); }

  /// Ranks count the numbers in order, and NaN comes next after infinity.
  __device__ static Rank rank_of(Real score) {
    return min(sort_key(score, false), sort_key(kInfinity<Real>, false) + 1);
  }
  __device__ static Real score_of(Rank rank) {
    constexpr Rank kSign = Rank{1} << (8 * sizeof(Rank) - 1);
    return std::bit_cast<Real>((rank & kSign) != 0 ? rank ^ kSign : ~rank);
  }

  /// This lane's from `first` on.
  __device__ Candidate candidate(int first, int end) const {
    Candidate own{kOut, 0};
    if (first < end - lane()) own = (candidates_ + lane())[first];
    return own;
  }

  __device__ void keep(bool is_kept, Candidate own) {
    const unsigned kept = __ballot_sync(kWholeWarp, is_kept);
    Candidate* to = candidates_ + static_cast<unsigned>(state.kept + before_lane(kept));
    if (is_kept) *to = own;
    state.kept += __popc(kept);
  }

  /// Halves its way to a bar that from `wanted` to `most` scores beat, or else to one below a score that many share.
  __device__ Cut raise_bar(int most) {
    Real held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = candidate(i * kWarp, state.kept).score;
    const auto for_scores = [&](const auto& visit) {
#pragma unroll
      for (const Real score : held) visit(score);
#pragma unroll 8
      for (int at = kHeld * kWarp + lane(); at < state.kept; at += kWarp) visit(candidates_[at].score);
    };
    Real best = kOut;
    for_scores([&](Real score) { best = fmax(best, score); });
    // The first guess finds whether there are enough NaNs, which that has passed over.
    Rank low = rank_of(state.bar), high = rank_of(kInfinity<Real>) + 1,
         middle = max(rank_of(across_lanes(best, Larger())), low + 1);
    int above_high = 0;
    for (; high - low > 1; middle = low + (high - low) / 2) {
      int count = 0;
      for_scores([&, bar = score_of(middle)](Real score) { count += beats(score, bar); });
      count = __reduce_add_sync(kWholeWarp, count);
      if (count < wanted_)
        high = middle, above_high = count;
      else
        low = middle;
      if (count >= wanted_ && count <= most) return {state.bar = score_of(low), 0};
    }
    state.bar = score_of(low);
    return {score_of(high), wanted_ - above_high};
  }

  const int wanted_;
  Candidate* candidates_;
};

}  // namespace lacuna::detail::cuda
