// sddmm and spmm on tiles, with tensor cores. They are bound by memory. A warp keeps a patch of the result in
// registers, and loads its operands straight into them: the order of a sum's terms is free, as is that of a patch's
// rows and columns, and each is chosen so that a lane's elements are neighbours in memory.

#include "lacuna/sparse/products/cuda/lanes.cuh"
#include "lacuna/sparse/products/cuda/mma.cuh"
#include "lacuna/sparse/products/cuda/products.h"

namespace lacuna::detail::cuda {
namespace {

using Word = std::uint32_t;

/// A lane is 4g + t, as in multiply_16.
__device__ int lane_g() { return threadIdx.x % kWarp / 4; }
__device__ int lane_t() { return threadIdx.x % 4; }

template <int kElements, class T>
__device__ Pack<Word, kElements / 2> load_words(const T* from, bool exists = true) {
  using Wide = std::conditional_t<kElements == 8, uint4, std::conditional_t<kElements == 4, uint2, Word>>;
  return std::bit_cast<Pack<Word, kElements / 2>>(exists ? __ldg(reinterpret_cast<const Wide*>(from)) : Wide{});
}

/// Element i of two rows.
template <class Row>
__device__ Word pair_of(const Row* rows, int i) {
  return __byte_perm(rows[0][i / 2], rows[1][i / 2], i % 2 == 0 ? 0x5410 : 0x7632);
}

/// kDown by kAcross squares of 16. Each lane has 2 kDown rows, and two neighbours in each of 2 kAcross column groups.
template <class T, int kDown, int kAcross>
struct Patch {
  /// Takes 16 terms. left(row, half) and right(column, half) give two of this lane's four, in its rows and columns.
  template <class Left, class Right>
  __device__ void add(const Left& left, const Right& right) {
#pragma unroll
    for (int square = 0; square < kDown * kAcross; ++square) {
      const int i = square / kAcross * 2, j = square % kAcross * 2;
      const Word a[4] = {left(i, 0), left(i + 1, 0), left(i, 1), left(i + 1, 1)},
                 b[4] = {right(j, 0), right(j, 1), right(j + 1, 0), right(j + 1, 1)};
      multiply_16<T>(sums[i / 2][j / 2], a, b);
    }
  }

  /// The sum for one of this lane's rows, and that column of the lane with g = 2t + neighbour.
  __device__ float at(int row, int column, int neighbour) const {
    return sums[row / 2][column / 2][column % 2 * 4 + row % 2 * 2 + neighbour];
  }

  float sums[kDown][kAcross][8] = {};
};

template <class T, int kSpan>
__global__ void __launch_bounds__(Lanes::kBlock, 5)
    sddmm_kernel(ProductArrays<T> p, Lanes warps, int64_t tasks, const int64_t* entry_rows) {
  constexpr int kLines = kSpan / 8, kRun = kSpan / 4;
  const int64_t side = p.entries.side;
  warps.for_tasks(tasks, [&](int64_t member) {
    const int64_t top = take_digit(member, side / kSpan) * kSpan + lane_g();
    const int64_t tile = take_digit(member, p.entries.nnz), row = entry_rows[tile];
    const T* a = p.by_row(member, row * side + top);
    const T* b = p.by_column(
        member, (p.entries.first_column(row) + p.entries.columns[tile]) * side + lane_g() / 2 * kRun + lane_g() % 2);
    T* out = p.values(member) + (tile * side + top) * side + lane_t() * kRun;
#pragma unroll 1
    for (int left = 0; left < side; left += kSpan, b += kSpan * p.width) {
      Patch<T, kSpan / 16, kSpan / 16> patch;
#pragma unroll 1
      for (int64_t depth = 0; depth < p.width; depth += 32) {
        const int64_t own = depth + 8 * lane_t();
        Pack<Word, 4> rows[kLines], columns[kLines];
#pragma unroll
        for (int i = 0; i < kLines; ++i) {
          rows[i] = load_words<8>(a + 8 * i * p.width + own, own < p.width);
          columns[i] = load_words<8>(b + 2 * i * p.width + own, own < p.width);
        }
#pragma unroll
        for (int word = 0; word < 4; word += 2)
          patch.add([&](int i, int half) { return rows[i][word + half]; },
                    [&](int j, int half) { return columns[j][word + half]; });
      }
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        Pack<float, kRun> run;
#pragma unroll
        for (int j = 0; j < kRun; ++j) run[j] = patch.at(i, j / 2, j % 2);
        store_pack(out + 8 * i * side + left, run);
      }
    }
  });
}

constexpr int kStrip = 64;

/// A lane takes kRun neighbouring terms, and 8 neighbouring columns of the dense operand.
template <class T, int kSpan, bool kTurned>
__global__ void __launch_bounds__(Lanes::kBlock, 4)
    spmm_kernel(ProductArrays<T> p, Lanes warps, int64_t tasks, const int64_t* rows_by_length,
                const int64_t* turned_entries) {
  constexpr int kLines = kSpan / 8, kRun = kSpan / 4;
  const int64_t side = p.entries.side;
  warps.for_tasks(tasks, [&](int64_t member) {
    const int64_t left = take_digit(member, ceil_div(p.width, kStrip)) * kStrip,
                  top = take_digit(member, side / kSpan) * kSpan + lane_g() * kLines;
    const int64_t row = rows_by_length[take_digit(member, p.entries.rows)], first_column = p.entries.first_column(row),
                  column = left + 8 * lane_g();
    Patch<T, kSpan / 16, kStrip / 16> patch;
    for (int64_t entry = p.entries.offsets[row], end = p.entries.offsets[row + 1]; entry < end; ++entry) {
      const T* tile = p.values(member) + (kTurned ? turned_entries[entry] : entry) * side * side;
      const T* x = p.by_column(member, (first_column + p.entries.columns[entry]) * side) + column;
#pragma unroll 1
      for (int depth = lane_t() * kRun; depth < side; depth += kSpan) {
        constexpr int kLoads = kTurned ? kRun : kLines, kLength = kTurned ? kLines : kRun;
        Pack<Word, kLength / 2> values[kLoads];
        Pack<Word, 4> rows[kRun];
#pragma unroll
        for (int i = 0; i < kLoads; ++i)
          values[i] = load_words<kLength>(tile + (kTurned ? (depth + i) * side + top : (top + i) * side + depth));
#pragma unroll
        for (int i = 0; i < kRun; ++i) rows[i] = load_words<8>(x + (depth + i) * p.width, column < p.width);
#pragma unroll
        for (int term = 0; term < kRun; term += 4) {
          const auto of_tile = [&](int i, int half) {
            if constexpr (kTurned)
              return pair_of(values + term + 2 * half, i);
            else
              return values[i][term / 2 + half];
          };
          patch.add(of_tile, [&](int j, int half) { return pair_of(rows + term + 2 * half, j); });
        }
      }
    }
#pragma unroll
    for (int part = 0; part < 2 * kLines; ++part) {
      Pack<float, 8> run;
#pragma unroll
      for (int j = 0; j < 8; ++j) run[j] = patch.at(part / 2, j, part % 2);
      const int64_t first = left + 16 * lane_t() + part % 2 * 8;
      if (first < p.width) store_pack(p.by_row(member, row * side + top + part / 2) + first, run);
    }
  });
}

template <class T, int kSpan>
void multiply_with(const SparseProduct& problem) {
  const ProductArrays<T> p{problem};
  const Lanes warps(kWarp);
  const int64_t parts = p.entries.side / kSpan;
  if (problem.product == Product::sddmm) {
    const int64_t tasks = p.batch * p.entries.nnz * parts;
    launch(sddmm_kernel<T, kSpan>, warps.grid(tasks), p, warps, tasks, problem.entry_rows);
  } else {
    const int64_t tasks = p.batch * p.entries.rows * parts * ceil_div(p.width, kStrip);
    launch(problem.turned_entries == nullptr ? spmm_kernel<T, kSpan, false> : spmm_kernel<T, kSpan, true>,
           warps.grid(tasks), p, warps, tasks, problem.rows_by_length, problem.turned_entries);
  }
}

}  // namespace

void multiply_tiles(const SparseProduct& problem) {
  with_half_type(problem.dtype, [&]<class T>() {
    problem.entries.side % 32 == 0 ? multiply_with<T, 32>(problem) : multiply_with<T, 16>(problem);
  });
}

}  // namespace lacuna::detail::cuda
