#pragma once

#include "lacuna/sparse/attention/cuda/tiles/bands_and_fragments.cuh"

// One warp's products with rows in shared memory, on mma.sync.

namespace lacuna::detail::cuda {

/// Swizzled, so that the packs that eight lanes read lie in different banks, and a row still fills whole lines.
template <class T, int kRows, int kWidth>
struct SharedRows {
  static constexpr int kPerPack = 16 / sizeof(T), kPacks = kWidth / kPerPack;

  __device__ uint4& operator()(int row, int pack) {
    return packs[row][pack ^ (sizeof(T) == 4 ? (row & 6) ^ row % 2 * 4 : kPacks < 8 ? row / 2 % 4 : row % 8)];
  }

  alignas(128) uint4 packs[kRows][kPacks];
};

/// out = left right^T
template <class T, int kRows, int kWidth>
__device__ void multiply_rows(Fragment<kRows>& out, const Rounded<T, kWidth>& left,
                              SharedRows<T, kRows, kWidth>& right) {
  out = {};
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int depth = 0; depth < kWidth / 8; depth += 2) {
    uint32_t b[4];
#pragma unroll
    for (int column = 0; column < kRows; column += 16) {
      load_square<false>(b, right(column + lane / 16 * 8 + lane % 8, depth + lane / 8 % 2));
      multiply_16<T>(out.values + column / 2, left.words + 2 * depth, b);
    }
  }
}

/// out += left right
template <class T, int kRows, int kWidth>
__device__ void add_weighted_rows(Fragment<kWidth>& out, const Rounded<T, kRows>& left,
                                  SharedRows<T, kRows, kWidth>& right) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int depth = 0; depth < kRows; depth += 16) {
#pragma unroll
    for (int column = 0; column < kWidth; column += 16) {
      uint32_t b[4];
      load_square<true>(b, right(depth + lane % 16, column / 8 + lane / 16));
      multiply_16<T>(out.values + column / 2, left.words + depth / 4, b);
    }
  }
}

}  // namespace lacuna::detail::cuda
