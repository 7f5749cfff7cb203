#pragma once

#include "lacuna/sparse/attention/cuda/tile_parts.cuh"

// The softmax of the tile kernels, and what their backward passes keep of it.

namespace lacuna::detail::cuda {

/// The softmax of a thread's two rows, a tile at a time. Scores are taken relative to the largest one so far, and when
/// that changes, what has been summed is rescaled. To make this rare, it may lag until the weights would pass 2^8.
struct OnlineSoftmax {
  template <class Scores, class Result>
  __device__ void exponentiate(Scores& scores, Result& out) {
    constexpr float kMostLag = 8, kLargestFusedShift = 1024;
    float largest[2] = {tops[0], tops[1]};
    scores.for_each([&](float x, int half, int, int) { largest[half] = fmaxf(largest[half], x); });
    if (__any_sync(kWholeWarp, fmaxf(largest[0] - tops[0], largest[1] - tops[1]) * to_log2 > kMostLag)) {
      float kept[2];
      for (int half = 0; half < 2; ++half) {
        const float top = across_lanes(largest[half], Larger(), 4);
        kept[half] = fast_exp2((tops[half] - finite_top(top)) * to_log2);
        totals[half] *= kept[half];
        tops[half] = top;
        shifts[half] = finite_top(top) * to_log2;
      }
      out.for_each([&](float& value, int half, int, int) { value *= kept[half]; });
      subtracts_first = __any_sync(kWholeWarp, fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > kLargestFusedShift);
      if (subtracts_first) shifts[0] = shifts[1] = 0;
    }
    // Scaling and shifting in one instruction rounds the shift, which a score like -1e9 would not survive.
    if (subtracts_first) scores.for_each([&](float& x, int half, int, int) { x -= finite_top(tops[half]); });
    scores.for_each(
        [&](float& x, int half, int, int) { totals[half] += x = fast_exp2(fmaf(x, to_log2, -shifts[half])); });
  }

  /// Saves one row's statistics, and returns the factor for its result. Each split of the keys has its own.
  __device__ float finish(const AttentionProblem& p, const Head& head, int64_t row, int half) const {
    Statistics<float> saved;
    const float factor =
        finish_row(p.rule, head, blockIdx.y == 0, tops[half], across_lanes(totals[half], Plus(), 4), saved);
    if (threadIdx.x % 4 == 0 && row < p.q.rows)
      p.statistics_of<float>(head)[blockIdx.y * p.head_count * p.q.rows + row] = saved;
    return factor;
  }

  float to_log2;
  float tops[2] = {-kInfinity<float>, -kInfinity<float>};
  float shifts[2] = {};
  float totals[2] = {};  ///< Of this thread's columns.
  bool subtracts_first = false;
};

/// The kTeam threads that share a query each take a part of its delta. There are no branches, so that the loads for
/// several queries can overlap.
template <class T, int kWidth, int kTeam = 4>
__device__ QueryRecord find_record(const AttentionProblem& p, const Head& head, int64_t wanted_row) {
  constexpr int kPack = 8;
  const int64_t row = min(wanted_row, p.q.rows - 1), number = head.flat * p.q.rows + row;
  const float2 saved = __ldg(static_cast<const float2*>(p.statistics) + number);
  const T *out = p.out.row<T>(head, row), *out_grad = p.out_grad.row<T>(head, row);
  float delta = 0;
#pragma unroll
  for (int start = 0; start < kWidth; start += kTeam * kPack) {
    const int column = start + threadIdx.x % kTeam * kPack, read = column < p.v.width ? column : 0;
    const auto a = load_pack<kPack>(out + read), b = load_pack<kPack>(out_grad + read);
    float part = 0;
    for (int i = 0; i < kPack; ++i) part += a[i] * b[i];
    delta += column == read ? part : 0;
  }
  delta = p.delta_of(number, across_lanes(delta, Plus(), kTeam));
  const bool exists = row == wanted_row;
  return {exists ? saved.x : 0, exists ? -__log2f(saved.y) : kInfinity<float>, exists ? delta : 0, 0};
}

/// Those of a thread's two rows, with their keys for dropout.
template <class T, int kWidth>
__device__ void find_records(const AttentionProblem& p, const Head& head, int64_t first_row,
                             QueryRecord (&records)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) records[half] = find_record<T, kWidth>(p, head, first_row + 8 * half);
  if (!p.dropout.drops_any()) return;
  for (int half = 0; half < 2; ++half)
    records[half].dropout_key = p.dropout.row_key(head.flat * p.q.rows + first_row + 8 * half);
}

__device__ inline void write_record(const AttentionProblem& p, const TileLaunch& launch, const Head& head, int64_t row,
                                    const QueryRecord& record) {
  if (row < launch.padded_queries) launch.records[head.flat * launch.padded_queries + row] = record;
  if (p.deltas != nullptr && row < p.q.rows) static_cast<float*>(p.deltas)[head.flat * p.q.rows + row] = record.delta;
}

/// Those of a thread's two rows.
__device__ inline void write_records(const AttentionProblem& p, const TileLaunch& launch, const Head& head,
                                     int64_t first_row, const QueryRecord (&records)[2]) {
  for (int half = 0; half < 2 && threadIdx.x % 4 == 0; ++half)
    write_record(p, launch, head, first_row + 8 * half, records[half]);
}

}  // namespace lacuna::detail::cuda
