#pragma once

#include "lacuna/sparse/products/cuda/lanes.cuh"
#include "lacuna/sparse/products/cuda/mma.cuh"

namespace lacuna::detail::cuda {

/// A warp's products of 16 rows with 64 others, all read straight from wherever they lie. A thread has two of the
/// rows, and of each 8 columns two neighbours.
template <class T>
struct RowProducts {
  using Real = Compute<T>;
  static constexpr int kRows = 16, kColumns = 64;

  __device__ static int row(int half) { return threadIdx.x % kWarp / 4 + 8 * half; }
  __device__ static int first_column() { return threadIdx.x % 4 * 2; }

  /// row_at(i) and column_at(i) point at `width` elements, a multiple of 8.
  template <class RowAt, class ColumnAt>
  __device__ RowProducts(const RowAt& row_at, const ColumnAt& column_at, int width) {
    const T* rows[2] = {row_at(row(0)), row_at(row(1))};
    if constexpr (kIsHalf<T>) {
      const T* columns[kColumns / 8];
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) columns[i] = column_at(8 * i + row(0));
      // The order of a product's terms is free, so a lane takes 8 neighbours for two steps of the tensor cores.
      for (int depth = 0; depth < width; depth += 32) {
        const int at = depth + 4 * first_column();
        const auto load = [&](const T* from) {
          return at < width ? __ldg(reinterpret_cast<const uint4*>(from + at)) : uint4{};
        };
        const uint4 upper = load(rows[0]), lower = load(rows[1]);
        const uint32_t a[2][4] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
#pragma unroll
        for (int i = 0; i < kColumns / 8; i += 2) {
          const uint4 left = load(columns[i]), right = load(columns[i + 1]);
          const uint32_t b[2][4] = {{left.x, left.y, right.x, right.y}, {left.z, left.w, right.z, right.w}};
          multiply_16<T>(values + 4 * i, a[0], b[0]), multiply_16<T>(values + 4 * i, a[1], b[1]);
        }
      }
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

  /// Calls body(value, half, its column less the thread's first, its place among the values).
  template <class Body>
  __device__ void for_each(const Body& body) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) body(values[i], i / 2 % 2, i / 4 * 8 + i % 2, i);
  }

  Real values[kColumns / 2] = {};
};

}  // namespace lacuna::detail::cuda
