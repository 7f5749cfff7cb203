// sddmm and spmm on tiles, with tensor cores. A warp keeps a patch of the result in registers, and reads its operands
// through the L1 cache, which its neighbours share.

#include <mma.h>

#include "lacuna/sparse/products/cuda/lanes.cuh"
#include "lacuna/sparse/products/cuda/products.h"

namespace lacuna::detail::cuda {
namespace {

namespace wmma = nvcuda::wmma;

constexpr int kStep = 16;

/// kDown by kAcross squares of 16.
template <class T, int kDown, int kAcross>
class Patch {
 public:
  /// Only the first `across` columns of squares are used.
  __device__ explicit Patch(int across) : across_(across) {
    for_squares([&](int i, int j) { wmma::fill_fragment(sums_[i][j], 0); });
  }

  /// Adds a [rows, 16] times b [16, columns], which lies in memory as Layout says.
  template <class Layout>
  __device__ void add(const T* a, int64_t a_pitch, const T* b, int64_t b_pitch) {
    wmma::fragment<wmma::matrix_a, kStep, kStep, kStep, T, wmma::row_major> left[kDown];
    wmma::fragment<wmma::matrix_b, kStep, kStep, kStep, T, Layout> right[kAcross];
    for_squares([&](int i, int j) {
      if (j == 0) wmma::load_matrix_sync(left[i], a + i * kStep * a_pitch, a_pitch);
      if (i == 0)
        wmma::load_matrix_sync(right[j], b + j * kStep * (std::is_same_v<Layout, wmma::row_major> ? 1 : b_pitch),
                               b_pitch);
      wmma::mma_sync(sums_[i][j], left[i], right[j], sums_[i][j]);
    });
  }

  /// Through shared memory, since which lane holds which element is not specified.
  __device__ void store(T* to, int64_t pitch) const {
    __shared__ alignas(32) float staging[Lanes::kBlock / kWarp][kStep * kStep];
    float* square = staging[threadIdx.x / kWarp];
    const int lane = threadIdx.x % kWarp;
    for_squares([&](int i, int j) {
      wmma::store_matrix_sync(square, sums_[i][j], kStep, wmma::mem_row_major);
      __syncwarp();
      store_pack(to + (i * kStep + lane / 2) * pitch + j * kStep + lane % 2 * 8, load_raw<8>(square + lane * 8));
      __syncwarp();
    });
  }

 private:
  template <class Body>
  __device__ void for_squares(const Body& body) const {
#pragma unroll
    for (int square = 0; square < kDown * kAcross; ++square) {
      if (square % kAcross < across_) body(square / kAcross, square % kAcross);
    }
  }

  wmma::fragment<wmma::accumulator, kStep, kStep, kStep, float> sums_[kDown][kAcross];
  int across_;
};

template <class T, int kSquares>
__global__ void __launch_bounds__(Lanes::kBlock)
    sddmm_kernel(ProductArrays<T> p, const int64_t* rows, Lanes warps, int64_t tasks) {
  constexpr int kSpan = kSquares * kStep;
  const int64_t side = p.entries.side;
  warps.for_tasks(tasks, [&](int64_t member) {
    const int64_t left = take_digit(member, side / kSpan) * kSpan, top = take_digit(member, side / kSpan) * kSpan;
    const int64_t tile = take_digit(member, p.entries.nnz), row = rows[tile];
    const T* a = p.by_row(member, row * side + top);
    const T* b = p.by_column(member, (p.entries.first_column(row) + p.entries.columns[tile]) * side + left);
    Patch<T, kSquares, kSquares> patch(kSquares);
#pragma unroll 2
    for (int64_t depth = 0; depth < p.width; depth += kStep)
      patch.template add<wmma::col_major>(a + depth, p.width, b + depth, p.width);
    patch.store(p.values(member) + (tile * side + top) * side + left, side);
  });
}

constexpr int kSquaresAcross = 4;

template <class T, int kSquares>
__global__ void __launch_bounds__(Lanes::kBlock)
    spmm_kernel(ProductArrays<T> p, const int64_t* order, Lanes warps, int64_t tasks) {
  constexpr int kSpan = kSquares * kStep, kStrip = kSquaresAcross * kStep;
  const int64_t side = p.entries.side;
  warps.for_tasks(tasks, [&](int64_t member) {
    const int64_t left = take_digit(member, ceil_div(p.width, kStrip)) * kStrip,
                  top = take_digit(member, side / kSpan) * kSpan;
    const int64_t row = order[take_digit(member, p.entries.rows)], first_column = p.entries.first_column(row);
    Patch<T, kSquares, kSquaresAcross> patch(static_cast<int>(min(p.width - left, int64_t{kStrip}) / kStep));
    for (int64_t tile = p.entries.offsets[row]; tile < p.entries.offsets[row + 1]; ++tile) {
      const T* a = p.values(member) + (tile * side + top) * side;
      const T* b = p.by_column(member, (first_column + p.entries.columns[tile]) * side) + left;
      for (int64_t depth = 0; depth < side; depth += kStep)
        patch.template add<wmma::row_major>(a + depth, side, b + depth * p.width, p.width);
    }
    patch.store(p.by_row(member, row * side + top) + left, p.width);
  });
}

template <class T, int kSquares>
void multiply_with(const SparseProduct& problem) {
  const ProductArrays<T> p{problem};
  const Lanes warps(kWarp);
  const int64_t parts = p.entries.side / (kSquares * kStep);
  if (problem.product == Product::sddmm) {
    const int64_t tasks = p.batch * p.entries.nnz * parts * parts;
    launch(sddmm_kernel<T, kSquares>, warps.grid(tasks), p, p.entry_rows, warps, tasks);
  } else {
    const int64_t tasks = p.batch * p.entries.rows * parts * ceil_div(p.width, kSquaresAcross * kStep);
    launch(spmm_kernel<T, kSquares>, warps.grid(tasks), p, p.rows_by_length, warps, tasks);
  }
}

}  // namespace

void multiply_tiles(const SparseProduct& problem) {
  const bool is_large = problem.entries.side % (2 * kStep) == 0;
  if (problem.dtype == DType::f16)
    return is_large ? multiply_with<__half, 2>(problem) : multiply_with<__half, 1>(problem);
  is_large ? multiply_with<__nv_bfloat16, 2>(problem) : multiply_with<__nv_bfloat16, 1>(problem);
}

}  // namespace lacuna::detail::cuda
