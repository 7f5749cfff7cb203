#pragma once

#include <numbers>

#include "lacuna/sparse/attention/cuda/tiles/bands_and_fragments.cuh"

namespace lacuna::detail::cuda {

/// The softmax of a thread's two rows, a tile at a time. Scores are taken relative to the largest one so far, and when
/// that changes, what has been summed is rescaled. To make this rare, it may lag until the weights would pass 2^8.
struct OnlineSoftmax {
  template <class Scores, class Result>
  __device__ void exponentiate(Scores& scores, Result& out) {
    keep_up(scores, out);
    scores.for_each([&](float& x, int half, int, int) { totals[half] += x = weight(x, half); });
  }

  /// Likewise, but it looks for the largest score only if the weights turn out too large. That takes more registers.
  template <class T, int kTile, class Result>
  __device__ Rounded<T, kTile> guess_weights(Fragment<kTile>& scores, Result& out) {
    constexpr float kLargestSum = 4096;
    for (bool looks = must_look;; looks = true) {
      if (looks) keep_up(scores, out);
      Fragment<kTile> weights;
      float sums[2] = {-0.0F, -0.0F};
      scores.for_each([&](float x, int half, int, int i) { sums[half] += weights[i] = weight(x, half); });
      Rounded<T, kTile> rounded(weights);
      for (uint32_t& word : rounded.words) asm volatile("" : "+r"(word));  // Or it would be rounded after the test.
      if (looks || __all_sync(kWholeWarp, sums[0] + sums[1] <= kLargestSum)) {
        totals[0] += sums[0], totals[1] += sums[1];
        return rounded;
      }
    }
  }

  __device__ float weight(float score, int half) const { return fast_exp2(fmaf(score, to_log2, -shifts[half])); }

  template <class Scores, class Result>
  __device__ void keep_up(Scores& scores, Result& out) {
    constexpr float kMostLag = 8;
    float largest[2] = {tops[0], tops[1]};
    scores.for_each([&](float x, int half, int, int) { largest[half] = fmaxf(largest[half], x); });
    if (__any_sync(kWholeWarp, fmaxf(largest[0] - tops[0], largest[1] - tops[1]) * to_log2 > kMostLag)) {
      float kept[2];
      for (int half = 0; half < 2; ++half) {
        const float top = across_lanes(largest[half], Larger(), 4);
        kept[half] = fast_exp2((tops[half] - finite_top(top)) * to_log2);
        totals[half] *= kept[half];
        tops[half] = top;
      }
      out.for_each([&](float& value, int half, int, int) { value *= kept[half]; });
      follow_tops();
    }
    if (subtracts_first) scores.for_each([&](float& x, int half, int, int) { x -= finite_top(tops[half]); });
  }

  __device__ void follow_tops() {
    for (int half = 0; half < 2; ++half) shifts[half] = finite_top(tops[half]) * to_log2;
    subtracts_first = __any_sync(kWholeWarp, fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > kLargestFusedShift);
    if (subtracts_first) shifts[0] = shifts[1] = 0;
    must_look = subtracts_first || __any_sync(kWholeWarp, fminf(tops[0], tops[1]) == -kInfinity<float>);
  }

  /// Takes up two rows where an earlier kernel finished them.
  template <class T, int kColumns>
  __device__ void resume(const AttentionProblem& p, const Head& head, const RowPair& rows, Fragment<kColumns>& out) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool exists = rows[half] >= 0;
      const int index = max(rows[half], 0);
      const auto saved =
          exists ? static_cast<const Statistics<float>*>(p.statistics)[p.place_of(head, index)] : Statistics<float>();
      const float total = saved.inverse == 0 ? 0 : __frcp_rn(saved.inverse);
      tops[half] = total == 0 ? -kInfinity<float> : saved.top, totals[half] = total / 4;
      const T* row = p.out.row<T>(head, index) + out.first_column();
#pragma unroll
      for (int column = 0; column < kColumns; column += 8) {
        const uint32_t pair = exists && column < p.out.width ? *reinterpret_cast<const uint32_t*>(row + column) : 0;
        for (int i = 0; i < 2; ++i) out[column / 2 + 2 * half + i] = unpack_half<T>(pair, i) * total;
      }
    }
    follow_tops();
  }

  /// Saves the statistics of a row of q, and returns the factor for its result. Each split of the keys has its own.
  __device__ float finish(const AttentionProblem& p, const Head& head, int row, int half) const {
    Statistics<float> saved;
    const float factor =
        finish_row(p.rule, head, blockIdx.y == 0, tops[half], across_lanes(totals[half], Plus(), 4), saved);
    if (threadIdx.x % 4 == 0 && row >= 0)
      static_cast<Statistics<float>*>(p.statistics)[blockIdx.y * p.head_count * p.q.rows + p.place_of(head, row)] =
          saved;
    return factor;
  }

  float to_log2 = std::numbers::log2e_v<float>;
  float tops[2] = {-kInfinity<float>, -kInfinity<float>};
  float shifts[2] = {};
  float totals[2] = {};  ///< Of this thread's columns.
  bool subtracts_first = false, must_look = true;
};

// Keeps float32 results from drifting over very many tiles. Now and then a sum is carried from its registers to an
// earlier part, which is volatile so that it takes none.

inline constexpr int kTilesBetweenCarries = 64;

enum class Carry { first, next, back };

/// What the addition rounds away stays behind, as in Kahan's sum. `kept` first rescales the earlier part.
__device__ inline void carry(Carry step, volatile float& earlier, float& recent, float kept) {
  const float before = step == Carry::first ? 0 : earlier * kept, sum = before + recent;
  earlier = sum;
  recent = step == Carry::back ? sum : isfinite(sum) ? recent - (sum - before) : 0;
}

template <int kColumns>
__device__ void carry(Carry step, volatile float* earlier, Fragment<kColumns>& recent,
                      const float (&kept)[2] = {1, 1}) {
  recent.for_each([&](float& x, int half, int, int i) { carry(step, earlier[i], x, kept[half]); });
}

}  // namespace lacuna::detail::cuda
