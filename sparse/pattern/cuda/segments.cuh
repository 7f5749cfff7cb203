#pragma once

#include "lacuna/sparse/pattern/segment_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail::cuda {

/// A warp takes neighbouring positions in each of its turns, so only the first turn searches all the segments.
template <class Step>
__global__ void positions_kernel(RawSegments segments, int turns, Step step) {
  int64_t position = thread_index() / kWarp * kWarp * turns + threadIdx.x % kWarp, segment = 0;
  for (int turn = 0; turn < turns && position < segments.total; ++turn, position += kWarp) {
    int64_t reach = turn == 0 ? segments.count : 1;
    while (segment + reach < segments.count && segments.offsets[segment + reach] <= position) reach *= 4;
    segment =
        steps::first_at_least(segments.offsets, segment + 1, min(segment + reach, segments.count), position + 1) - 1;
    step(segment, position - segments.offsets[segment], position);
  }
}

template <class Step>
void for_positions(const RawSegments& segments, const Step& step) {
  constexpr int64_t kResidentThreads = 2048, kMostTurns = 8;
  const auto turns = static_cast<int>(
      std::clamp<int64_t>(segments.total / (kResidentThreads * multiprocessor_count()), 1, kMostTurns));
  launch(positions_kernel<Step>, Grid::of_threads(round_up(ceil_div(segments.total, turns), kWarp)), segments, turns,
         step);
}

/// sort_keys, which also writes where each key from 0 to `largest` begins in that order.
Buffer group_by_key(int64_t* places, int64_t* offsets, const RawArray& keys, int64_t largest);

/// Sorts each row's columns, and merges repeats.
CsrBuffers merge_rows(const RawSegments& rows, const int32_t* columns, int64_t width);

}  // namespace lacuna::detail::cuda
