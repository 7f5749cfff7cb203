#pragma once

#include "lacuna/sparse/products/cuda/lanes.cuh"
#include "lacuna/sparse/products/cuda/mma.cuh"

namespace lacuna::detail::cuda {

/// A warp's products of 16 rows with 64 others, all read straight from memory. A thread has two of the rows, and of
/// each 8 columns two neighbours.
template <class T>
struct RowProducts {
  using Real = Compute<T>;
  static constexpr int kRows = 16, kColumns = 64;

  __device__ static int row(int half) { return threadIdx.x % kWarp / 4 + 8 * half; }
  __device__ static int first_column() { return threadIdx.x % 4 * 2; }

  /// `rows` are the thread's two. They and column_at(i) have `width` elements, a multiple of 8.
  template <class ColumnAt>
  __device__ RowProducts(const T* const (&rows)[2], int width, const ColumnAt& column_at) {
    if constexpr (kIsHalf<T>) {
      const T* columns[kColumns / 8];
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) columns[i] = column_at(8 * i + row(0));
      multiply(rows, width, [&](int i, int depth) { return load(columns[i], depth, width); });
    } else {
      constexpr int kPack = kPerLane<T>;
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        const T* columns[2] = {column_at(8 * i + first_column()), column_at(8 * i + first_column() + 1)};
#pragma unroll 1
        for (int at = 0; at < width; at += kPack) {
          const Pack<T, kPack> a[2] = {load_raw<kPack>(rows[0] + at), load_raw<kPack>(rows[1] + at)},
                               b[2] = {load_raw<kPack>(columns[0] + at), load_raw<kPack>(columns[1] + at)};
#pragma unroll
          for (int j = 0; j < 4 * kPack; ++j) values[4 * i + j % 4] += a[j % 4 / 2][j / 4] * b[j % 2][j / 4];
        }
      }
    }
  }

  /// Likewise with a panel of BlockChoice, whose loads are whole lines of the cache.
  __device__ RowProducts(const T* const (&rows)[2], const T* panel, int width) {
    if constexpr (kIsHalf<T>) {
      const auto* own = reinterpret_cast<const uint4*>(panel) + threadIdx.x % kWarp;
      multiply(rows, width, [&](int i, int depth) { return __ldg(own + depth * (kColumns / 8) + i * kWarp); });
    } else {
#pragma unroll 2
      for (int at = 0; at < width; ++at) {
        const T a[2] = {rows[0][at], rows[1][at]};
#pragma unroll
        for (int i = 0; i < kColumns / 8; ++i) {
          const Pack<T, 2> b = load_raw<2>(panel + at * kColumns + 8 * i + first_column());
          for (int j = 0; j < 4; ++j) values[4 * i + j] += a[j / 2] * b[j % 2];
        }
      }
    }
  }

  /// Calls body(value, half, its column less the thread's first, its place among the values).
  template <class Body>
  __device__ void for_each(const Body& body) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) body(values[i], i / 2 % 2, i / 4 * 8 + i % 2, i);
  }

  Real values[kColumns / 2] = {};

 private:
  __device__ static uint4 load(const T* row, int depth, int width) {
    const int at = depth + 4 * first_column();
    uint4 words{};
    if (at < width) words = __ldg(reinterpret_cast<const uint4*>(row + at));
    return words;
  }

  /// The order of a product's terms is free, so a lane takes 8 neighbours for two steps of the tensor cores.
  template <class LoadColumn>
  __device__ void multiply(const T* const (&rows)[2], int width, const LoadColumn& load_column) {
    const auto add_32_terms = [&](int depth) {
      // Masking puts the words into the registers that the products need. Otherwise each would move them there anew.
      const int at = depth + 4 * first_column(), inside = (at - width) >> 31;
      const uint4 upper = __ldg(reinterpret_cast<const uint4*>(rows[0] + (at & inside))),
                  lower = __ldg(reinterpret_cast<const uint4*>(rows[1] + (at & inside)));
      uint32_t a[2][4] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
#pragma unroll
      for (int i = 0; i < 8; ++i) asm("and.b32 %0, %0, %1;" : "+r"(a[i / 4][i % 4]) : "r"(inside));
#pragma unroll
      for (int i = 0; i < kColumns / 8; i += 2) {
        const uint4 left = load_column(i, depth), right = load_column(i + 1, depth);
        const uint32_t b[2][4] = {{left.x, left.y, right.x, right.y}, {left.z, left.w, right.z, right.w}};
        multiply_16<T>(values + 4 * i, a[0], b[0]), multiply_16<T>(values + 4 * i, a[1], b[1]);
      }
    };
    add_32_terms(0);
#pragma unroll 1
    for (int depth = 32; depth < width; depth += 32) add_32_terms(depth);
  }
};

}  // namespace lacuna::detail::cuda
