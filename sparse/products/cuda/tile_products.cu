// sddmm and spmm on tiles, with tensor cores. They are bound by memory, so a block reads each operand once and in whole
// lines, and its warps share it. A tile is cut into squares of kSpan.

#include <cute/arch/copy_sm80.hpp>

#include "lacuna/sparse/products/cuda/mma.cuh"
#include "lacuna/sparse/products/kernels.h"

namespace lacuna::detail::cuda {
namespace {

/// The columns that fill a line of the cache.
constexpr int kStrip = 64;

/// A warp with 32 rows reads the right operand half as often as two with 16 would.
template <int kSpan>
constexpr int kWarpRows = std::min(kSpan, 32);
template <int kSpan>
constexpr int kPieceThreads = kSpan / kWarpRows<kSpan> * kWarp;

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
  __device__ Pack<uint32_t, 4> square(int line, int depth) {
    const int lane = threadIdx.x % kWarp;
    Pack<uint32_t, 4> words;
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
      Pack<uint32_t, 4> rows[kRows / 16];
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i) rows[i] = left.template square<kLeftTurned>(top() + 16 * i, depth);
#pragma unroll
      for (int j = 0; j < kColumns / 16; ++j) {
        const auto square = right.template square<kRightTurned>(16 * j, depth);
        const uint32_t columns[4] = {square[0], square[2], square[1], square[3]};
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
      reinterpret_cast<uint32_t*>(&through(top() + 8 * i + lane / 4, pack))[lane % 4] = pack_pair<T>(two[0], two[1]);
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

/// A block takes the same rows of so many tiles, since neighbours mostly share their left operand.
template <int kSpan>
constexpr int kRun = kSpan == 64 ? 4 : 8;

template <class T, int kSpan, int kStrips>
__global__ void __launch_bounds__(kPieceThreads<kSpan>)
    sddmm_kernel(ProductArrays<T> p, int64_t tasks, const int64_t* entry_rows) {
  constexpr int kDepth = kStrips * kStrip;
  __shared__ Piece<T, kSpan> lefts[kStrips], rights[kStrips], results;
  const int side = p.entries.side;
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    int64_t member = task, held_row = -1;
    const int64_t top = take_digit(member, side / kSpan) * kSpan,
                  first = take_digit(member, ceil_div(p.entries.nnz, kRun<kSpan>)) * kRun<kSpan>,
                  end = min(first + kRun<kSpan>, p.entries.nnz);
    const auto load = [&](int64_t row, int64_t column, int left, int64_t depth) {
      const T* a = p.by_row(member, row * side + top);
      const T* b = p.by_column(member, (p.entries.first_column(row) + column) * side + left);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip, depth += kStrip) {
        const int64_t at = depth < p.width ? depth : 0;
        if (row != held_row) lefts[strip].template load<kStrip>(a + at, p.width, p.width - depth);
        rights[strip].template load<kStrip>(b + at, p.width, p.width - depth);
      }
      if (p.width <= kDepth) held_row = row;
    };
    int64_t row = entry_rows[first], column = p.entries.columns[first];
    load(row, column, 0, 0);
#pragma unroll 1
    for (int64_t tile = first; tile < end; ++tile) {
      const int64_t next = min(tile + 1, end - 1), next_row = entry_rows[next], next_column = p.entries.columns[next];
#pragma unroll 1
      for (int left = 0; left < side; left += kSpan) {
        Patch<T, kSpan, kSpan> patch;
#pragma unroll 1
        for (int64_t depth = kDepth;; depth += kDepth) {
          cute::cp_async_wait<0>();
          __syncthreads();
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip)
            patch.template add<kStrip, false, false>(lefts[strip], rights[strip]);
          __syncthreads();
          if (depth >= p.width) break;
          load(row, column, left, depth);
        }
        // The next square's operands arrive while this one is stored.
        const bool ends_tile = left + kSpan == side;
        if (ends_tile) row = next_row, column = next_column;
        if (!ends_tile || next > tile) load(row, column, ends_tile ? 0 : left + kSpan, 0);
        patch.store(results, p.values(member) + (tile * side + top) * side + left, side);
      }
    }
  }
}

/// A block finds one strip of kSpan rows.
template <class T, int kSpan, bool kTurned>
__global__ void __launch_bounds__(kPieceThreads<kSpan>)
    spmm_kernel(ProductArrays<T> p, int64_t tasks, const int64_t* rows_by_length, const int64_t* turned_entries,
                const bool* present) {
  constexpr int kStages = 3;
  __shared__ Piece<T, kSpan> lefts[kStages], rights[kStages];
  const int64_t side = p.entries.side;
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
    int64_t member = task;
    const int64_t left = take_digit(member, ceil_div(p.width, kStrip)) * kStrip,
                  top = take_digit(member, side / kSpan) * kSpan,
                  row = rows_by_length[take_digit(member, p.entries.rows)];
    const int64_t begin = p.entries.offsets[row], end = p.entries.offsets[row + 1];
    const T* values = p.values(member) + (kTurned ? top : top * side);
    const T* x = p.by_column(member, p.entries.first_column(row) * side) + left;

    // The indices are read a step before the copy that needs them.
    int64_t entry = begin, depth = 0, tile = 0, column = 0;
    const auto read_indices = [&] {
      if (entry < end) tile = kTurned ? turned_entries[entry] : entry, column = p.entries.columns[entry];
    };
    const auto load_next = [&](int stage) {
      if (entry < end) {
        lefts[stage].template load<kSpan>(values + tile * side * side + (kTurned ? depth * side : depth), side);
        rights[stage].template load<kStrip>(x + (column * side + depth) * p.width, p.width, p.width - left);
        depth += kSpan;
        if (depth == side) depth = 0, ++entry, read_indices();
      }
      cute::cp_async_fence();
    };
    read_indices();
    for (int stage = 0; stage < kStages - 1; ++stage) load_next(stage);

    Patch<T, kSpan, kStrip> patch;
    int stage = 0;
#pragma unroll 1
    for (int64_t steps = (end - begin) * (side / kSpan); steps > 0; --steps, stage = (stage + 1) % kStages) {
      cute::cp_async_wait<kStages - 2>();
      __syncthreads();
      load_next((stage + kStages - 1) % kStages);
      patch.template add<kSpan, kTurned, true>(lefts[stage], rights[stage]);
    }
    __syncthreads();
    T* const out = p.by_row(member, row * side + top) + left;
    patch.store(lefts[0], out, p.width, p.width - left);
    if (!__syncthreads_or(present != nullptr && !patch.is_finite())) continue;
#pragma unroll 1
    for (int at = threadIdx.x; at < kSpan * kStrip; at += kPieceThreads<kSpan>) {
      const int line = at / kStrip, within = at % kStrip;
      if (left + within < p.width) {
        out[line * p.width + within] = static_cast<T>(
            p.template sum_of_entries<float>(present, turned_entries, member, row, top + line, left + within));
      }
    }
  }
}

template <class T, int kSpan>
void multiply_with(const SparseProduct& problem) {
  const ProductArrays<T> p{problem};
  const int64_t parts = p.entries.side / kSpan;
  if (problem.product == PatternProduct::sddmm) {
    const int64_t tasks = p.batch * ceil_div(p.entries.nnz, kRun<kSpan>) * parts;
    launch(p.width <= kStrip ? sddmm_kernel<T, kSpan, 1> : sddmm_kernel<T, kSpan, 2>, Grid(tasks, kPieceThreads<kSpan>),
           p, tasks, problem.entry_rows);
  } else {
    const int64_t tasks = p.batch * p.entries.rows * parts * ceil_div(p.width, kStrip);
    launch(problem.turned_entries == nullptr ? spmm_kernel<T, kSpan, false> : spmm_kernel<T, kSpan, true>,
           Grid(tasks, kPieceThreads<kSpan>), p, tasks, problem.rows_by_length, problem.turned_entries,
           problem.present);
  }
}

}  // namespace

void multiply_tiles(const SparseProduct& problem) {
  const int side = problem.entries.side;
  with_half_type(problem.dtype, [&]<class T>() {
    (side % 64 == 0 ? multiply_with<T, 64> : side % 32 == 0 ? multiply_with<T, 32> : multiply_with<T, 16>)(problem);
  });
}

}  // namespace lacuna::detail::cuda
