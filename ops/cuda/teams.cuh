#pragma once

#include <bit>

#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail::cuda {

/// Gives each row of a matrix a team of threads: part of a warp for a short row, a whole block for a long one.
/// A row is read several times, from the L1 cache after the first.
struct Teams {
  Teams(int64_t row_count, int64_t row_width, int pack) : rows(row_count), width(row_width) {
    const auto packs = static_cast<uint64_t>(width / pack);
    size = packs > 8 * kWarp ? kThreads : static_cast<int>(std::min<uint64_t>(kWarp, std::bit_floor(packs)));
  }

  Grid grid() const { return Grid::of_threads(rows * size); }

  /// Calls body(row, is_real). All threads of a block take the same number of turns, as across_team() needs.
  template <class Body>
  __device__ void for_rows(const Body& body) const {
    const int per_block = kThreads / size;
    for (int64_t first = int64_t{blockIdx.x} * per_block; first < rows; first += int64_t{gridDim.x} * per_block) {
      const int64_t row = first + threadIdx.x / size;
      body(min(row, rows - 1), row < rows);
    }
  }

  /// Calls body(column) for the first column of each of this thread's packs.
  template <int kCount, class Body>
  __device__ void for_packs(const Body& body) const {
    for_range<kCount>((threadIdx.x & (size - 1)) * kCount, width, body);
  }

  /// Likewise from one of those columns on. Single elements go several at a time, or too few loads would be in flight.
  template <int kCount, class Body>
  __device__ void for_range(int64_t column, int64_t end, const Body& body) const {
    if constexpr (constexpr int kTogether = 8; kCount == 1) {
      for (; column + (kTogether - 1) * size < end; column += kTogether * size) {
#pragma unroll
        for (int i = 0; i < kTogether; ++i) body(column + i * size);
      }
    }
    for (; column < end; column += size * kCount) body(column);
  }

  /// Calls add(column, sum) for each of those packs, and gives the whole team the total. A long row is summed in
  /// pieces, or its later terms would be lost in rounding.
  template <int kCount, class Real, class Add>
  __device__ Real sum(const Add& add) const {
    constexpr int kPacksInAPiece = 32;
    const int step = size * kCount;
    Real total = 0;
    for (int64_t column = (threadIdx.x & (size - 1)) * kCount; column < width; column += kPacksInAPiece * step) {
      Real piece = 0;
      for_range<kCount>(column, min(width, column + kPacksInAPiece * step), [&](int64_t at) { add(at, piece); });
      total += piece;
    }
    return across_team(total, Plus(), size);
  }

  int64_t rows;
  int64_t width;
  int size;
};

/// across_lanes() for a team of any size, of which it takes at most a warp. Its branches would cost more than the
/// shuffles that a small team does not need.
template <class T, class Merge>
__device__ T across_lanes_of(int team, T value, Merge merge) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const T merged = merge(value, __shfl_xor_sync(kWholeWarp, value, distance));
    value = distance < team ? merged : value;
  }
  return value;
}

/// Calls `body.operator()<T, kCount>()`, with packs of 16 bytes if the rows of all these arrays allow it.
template <class Body>
void with_packs(DType dtype, int64_t width, std::initializer_list<const void*> arrays, const Body& body) {
  with_float_type(dtype, [&]<class T>() {
    if constexpr (constexpr int kPack = 16 / sizeof(T); kPack > 2) {
      if (width % kPack == 0 && std::ranges::all_of(arrays, is_aligned)) return body.template operator()<T, kPack>();
    }
    body.template operator()<T, 1>();
  });
}

}  // namespace lacuna::detail::cuda
