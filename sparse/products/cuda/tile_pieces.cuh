#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "lacuna/sparse/products/cuda/mma.cuh"

// The operands and the result of a block that multiplies matrices of kSpan rows.

namespace lacuna::detail::cuda {

/// The columns that fill a line of the cache.
inline constexpr int kStrip = 64;

/// A warp with 32 rows reads the right operand half as often as two with 16 would.
template <int kSpan>
inline constexpr int kWarpRows = std::min(kSpan, 32);
template <int kSpan>
inline constexpr int kPieceThreads = kSpan / kWarpRows<kSpan> * kWarp;

/// Up to kStrip columns of a matrix, in shared memory.
template <class T, int kSpan>
struct Piece {
  /// Swizzled, so that the packs that eight lanes read lie in different banks.
  __device__ uint4& operator()(int row, int pack) { return packs[row][pack ^ row % 8]; }

  /// The whole block begins the copy. Columns beyond the matrix arrive as zeros.
  template <int kColumns>
  __device__ void load(const T* from, int64_t stride, int64_t columns = kColumns) {
    constexpr int kPacks = kColumns / 8, kApart = kPieceThreads<kSpan> / kPacks;
    const int pack = threadIdx.x % kPacks, row = threadIdx.x / kPacks;
    const bool exists = pack * 8 < columns;
    from += row * stride + (exists ? pack * 8 : 0);
#pragma unroll
    for (int down = 0; down < kSpan; down += kApart, from += kApart * stride) {
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*reinterpret_cast<const uint4*>(from),
                                                         (*this)(row + down, pack), exists);
    }
  }

  /// 16 terms of 16 rows, or if it is turned of 16 columns, as a left operand.
  template <bool kTurned>
  __device__ Pack<std::uint32_t, 4> square(int line, int depth) {
    const int lane = threadIdx.x % kWarp;
    Pack<std::uint32_t, 4> words;
    load_square<kTurned>(words.values, kTurned ? (*this)(depth + lane / 16 * 8 + lane % 8, line / 8 + lane / 8 % 2)
                                               : (*this)(line + lane % 16, depth / 8 + lane / 16));
    return words;
  }

  alignas(128) uint4 packs[kSpan][kStrip / 8];
};

/// A warp's rows of the result.
template <class T, int kSpan, int kColumns>
class Patch {
 public:
  /// Adds left right^T, with either of them turned first.
  template <int kDepth, bool kLeftTurned, bool kRightTurned>
  __device__ void add(Piece<T, kSpan>& left, Piece<T, kSpan>& right) {
#pragma unroll
    for (int depth = 0; depth < kDepth; depth += 16) {
      Pack<std::uint32_t, 4> rows[kRows / 16];
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i) rows[i] = left.template square<kLeftTurned>(top() + 16 * i, depth);
#pragma unroll
      for (int j = 0; j < kColumns / 16; ++j) {
        const auto square = right.template square<kRightTurned>(16 * j, depth);
        const std::uint32_t columns[4] = {square[0], square[2], square[1], square[3]};
#pragma unroll
        for (int i = 0; i < kRows / 16; ++i) multiply_16<T>(sums_[i][j], rows[i].values, columns);
      }
    }
  }

  __device__ bool is_finite() const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kRows * kColumns / kWarp; ++i) total += (&sums_[0][0][0])[i];
    return isfinite(total);
  }

  /// The sums pass through its rows of a piece, so that each store fills whole lines.
  __device__ void store(Piece<T, kSpan>& through, T* to, int64_t stride, int64_t columns = kColumns) const {
    constexpr int kPacks = kColumns / 8;
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int part = 0; part < kRows / 8 * kPacks; ++part) {
      const int i = part / kPacks, pack = part % kPacks;
      const float* two = sums_[i / 2][pack / 2] + pack % 2 * 4 + i % 2 * 2;
      reinterpret_cast<std::uint32_t*>(&through(top() + 8 * i + lane / 4, pack))[lane % 4] =
          pack_pair<T>(two[0], two[1]);
    }
    __syncwarp();
#pragma unroll
    for (int down = 0; down < kRows; down += kWarp / kPacks) {
      const int row = top() + down + lane / kPacks, pack = lane % kPacks;
      if (pack * 8 < columns) *reinterpret_cast<uint4*>(to + row * stride + pack * 8) = through(row, pack);
    }
  }

 private:
  static constexpr int kRows = kWarpRows<kSpan>;
  __device__ static int top() { return threadIdx.x / kWarp * kRows; }

  float sums_[kRows / 16][kColumns / 16][8] = {};
};

}  // namespace lacuna::detail::cuda
