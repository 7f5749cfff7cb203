#pragma once

#include <bit>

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

/// A team of 2^shift threads takes each segment, so nothing is searched.
template <class Step>
__global__ void segments_kernel(RawSegments segments, int shift, Step step) {
  for (int64_t segment = thread_index() >> shift; segment < segments.count; segment += thread_count() >> shift) {
    const int64_t first = segments.offsets[segment];
    const auto length = static_cast<int>(segments.offsets[segment + 1] - first);
    for (int k = threadIdx.x & ((1 << shift) - 1); k < length; k += 1 << shift) step(segment, k, first + k);
  }
}

template <class Step>
void for_positions(const RawSegments& segments, const Step& step) {
  constexpr int64_t kResidentThreads = 2048, kMostTurns = 8, kMostTurnsOfATeam = 64;
  const auto turns = static_cast<int>(
      std::clamp<int64_t>(segments.total / (kResidentThreads * multiprocessor_count()), 1, kMostTurns));
  // Teams have about half the mean length. They suit many segments, of which none is far longer than that.
  const int shift = std::min<int>(std::bit_width(static_cast<std::uint64_t>(segments.total / segments.count / 3)), 5);
  if (turns == kMostTurns && segments.longest <= kMostTurnsOfATeam << shift)
    return launch(segments_kernel<Step>, Grid::of_threads(segments.count << shift), segments, shift, step);
  launch(positions_kernel<Step>, Grid::of_threads(round_up(ceil_div(segments.total, turns), kWarp)), segments, turns,
         step);
}

/// Sorts each row's columns, and merges repeats.
CsrBuffers merge_rows(const RawSegments& rows, const std::int32_t* columns, int64_t width);

}  // namespace lacuna::detail::cuda
