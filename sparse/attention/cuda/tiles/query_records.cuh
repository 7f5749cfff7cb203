#pragma once

#include <numbers>

#include "lacuna/sparse/attention/cuda/tiles/bands_and_fragments.cuh"

// What the backward passes need of each query.

namespace lacuna::detail::cuda {

struct alignas(16) QueryRecord {
  __device__ float weight(float score, float to_log2) const { return weight_below_top(score - top, to_log2); }
  __device__ float weight_below_top(float below, float to_log2) const {
    return fast_exp2(fmaf(below, to_log2, -shift));
  }

  float top;    ///< The largest score, or 0 if `shift` can take that in.
  float shift;  ///< The logarithm of the weights' total.
  float delta;
  uint32_t dropout_key;
};

inline constexpr int kStripRows = 16;

/// The records of 16 queries, laid out so that one load gives a thread a field of all its four.
struct RecordStrip {
  Pack<float, 4> tops[4], shifts[4], deltas[4];
  Pack<uint32_t, 4> dropout_keys[4];
};

/// That of this query and the 15 after it.
__device__ inline RecordStrip* records_at(const TileLaunch& launch, const Head& head, int64_t row) {
  return launch.records + static_cast<uint64_t>(head.flat * launch.padded_queries + row) / kStripRows;
}

/// Those of a tile whose columns are the queries.
template <int kTile>
struct ColumnRecords {
  __device__ QueryRecord operator()(int /*half*/, int offset) const {
    const RecordStrip& strip = strips[offset / kStripRows];
    const int lane = threadIdx.x % 4, i = offset / 8 % 2 * 2 + offset % 2;
    return {strip.tops[lane][i], strip.shifts[lane][i], strip.deltas[lane][i], strip.dropout_keys[lane][i]};
  }
  __device__ bool have_tops() const {
    const float2 two =
        reinterpret_cast<const float2*>(strips[threadIdx.x / 8 % (kTile / kStripRows)].tops)[threadIdx.x % 8];
    return __any_sync(kWholeWarp, two.x != 0 || two.y != 0);
  }

  const RecordStrip* strips;
};

/// Those of a thread's two rows.
struct RowRecords {
  __device__ const QueryRecord& operator()(int half, int /*offset*/) const { return own[half]; }
  __device__ bool have_tops() const { return __any_sync(kWholeWarp, own[0].top != 0 || own[1].top != 0); }

  QueryRecord own[2];
};

template <class Scores, class Records>
__device__ void turn_into_weights(Scores& scores, const Records& records, bool have_tops, float to_log2) {
  if (have_tops) scores.for_each([&](float& x, int half, int offset, int) { x -= records(half, offset).top; });
  scores.for_each([&](float& x, int half, int offset, int) { x = records(half, offset).weight_below_top(x, to_log2); });
}

// Below, a `row` is the problem's row_of() a query.

template <class T>
__device__ QueryRecord record_with(const AttentionProblem& p, int row, float2 saved, float delta) {
  QueryRecord record{saved.x, -__log2f(saved.y), delta, 0};
  const float shift = saved.x * (std::numbers::log2e_v<float> * p.rule.unit.narrow);
  if (kIsHalf<T> && fabsf(shift) <= kLargestFusedShift) record.top = 0, record.shift += shift;
  return row >= 0 ? record : QueryRecord{0, kInfinity<float>, 0, 0};
}

/// The kTeam threads that share a query each take a part of its delta. There are no branches, so that the loads for
/// several queries can overlap.
template <class T, int kWidth, int kTeam = 4>
__device__ QueryRecord find_record(const AttentionProblem& p, const Head& head, int row) {
  constexpr int kPack = 8;
  const int64_t index = static_cast<unsigned>(max(row, 0)), number = p.place_of(head, index);
  const float2 saved = __ldg(static_cast<const float2*>(p.statistics) + number);
  const T *out = p.out.row<T>(head, index), *out_grad = p.out_grad.row<T>(head, index);
  float delta = 0;
#pragma unroll
  for (int start = 0; start < kWidth; start += kTeam * kPack) {
    const int column = start + threadIdx.x % kTeam * kPack, read = column < p.v.width ? column : 0;
    const auto a = load_pack<kPack>(out + read), b = load_pack<kPack>(out_grad + read);
    float part = 0;
    for (int i = 0; i < kPack; ++i) part += a[i] * b[i];
    delta += column == read ? part : 0;
  }
  return record_with<T>(p, row, saved, p.delta_of(number, across_lanes(delta, Plus(), kTeam)));
}

/// Those of a thread's two rows, with their keys for dropout.
template <class T, int kWidth>
__device__ RowRecords find_records(const AttentionProblem& p, const Head& head, int64_t first_row,
                                   const RowPair& rows) {
  RowRecords records;
  if (p.continues) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t number = p.place_of(head, max(rows[half], 0));
      records.own[half] = record_with<T>(p, rows[half], __ldg(static_cast<const float2*>(p.statistics) + number),
                                         __ldg(static_cast<const float*>(p.deltas) + number));
    }
    return records;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) records.own[half] = find_record<T, kWidth>(p, head, rows[half]);
  for (int half = 0; half < 2 && p.dropout.drops_any(); ++half)
    records.own[half].dropout_key = p.dropout.row_key(head.flat * p.q.rows + first_row + 8 * half);
  return records;
}

__device__ inline void keep_delta(const AttentionProblem& p, const Head& head, int row, float delta) {
  if (p.deltas != nullptr && !p.continues && row >= 0) static_cast<float*>(p.deltas)[p.place_of(head, row)] = delta;
}

__device__ inline void write_record(RecordStrip& strip, int64_t query, const QueryRecord& record) {
  const auto lane = static_cast<unsigned>(query) % 8 / 2,
             i = static_cast<unsigned>(query) / 8 % 2 * 2 + static_cast<unsigned>(query) % 2;
  strip.tops[lane][i] = record.top, strip.shifts[lane][i] = record.shift, strip.deltas[lane][i] = record.delta;
  strip.dropout_keys[lane][i] = record.dropout_key;
}

__device__ inline void write_record(const TileLaunch& launch, const Head& head, int64_t query,
                                    const QueryRecord& record) {
  if (query < launch.padded_queries) write_record(*records_at(launch, head, query), query, record);
}

}  // namespace lacuna::detail::cuda
