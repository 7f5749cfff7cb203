#pragma once

#include "lacuna/sparse/pattern/entries.h"
#include "lacuna/tensor/detail/raw_array.h"

// The kernels of sddmm, spmm and the sparse softmax. They see CSR as block storage with tiles of side 1.

namespace lacuna::detail {

enum class PatternProduct { sddmm, spmm };

/// sddmm writes the values, and spmm the rows. No size is 0. Each member of a batch is contiguous and aligned to
/// 32 bytes, though the batch's stride may be 0; the width is a multiple of 16, or of 8 for CSR on a GPU.
struct SparseProduct {
  PatternProduct product;
  DType dtype;  ///< The CPU's tiles may be given bf16, and then write float32.
  Entries entries;
  int64_t batch, width;
  /// The values [batch, stored], the rows [batch, rows * side, width] and the columns [batch, columns * side, width].
  /// For sddmm's tiles on the CPU in a compute dtype, each tile of the last is transposed.
  void* data[3];
  int64_t strides[3];  ///< Of the batch.

  // Each kernel is given the one that it reads.
  const int64_t* entry_rows = nullptr;
  const int64_t* rows_by_length = nullptr;
  int32_t* narrow_offsets = nullptr;  ///< cuSPARSE wants them as wide as the columns.
  /// For spmm's tiles on a GPU. If it is set, the values are those of the transposed tensor, at these places.
  const int64_t* turned_entries = nullptr;
  /// For spmm's tiles: which of the values' slots are entries, or null if all are. The others hold zero.
  const bool* present = nullptr;
};

/// Its operands with their element type. Keep it within 128 bytes: nvcc compiles slower loops for a larger argument.
template <class T>
struct ProductArrays {
  explicit ProductArrays(const SparseProduct& p)
      : entries(p.entries),
        batch(p.batch),
        width(p.width),
        data{static_cast<T*>(p.data[0]), static_cast<T*>(p.data[1]), static_cast<T*>(p.data[2])},
        strides{p.strides[0], p.strides[1], p.strides[2]} {}

  LACUNA_HOST_DEVICE T* values(int64_t member) const { return data[0] + member * strides[0]; }
  LACUNA_HOST_DEVICE T* by_row(int64_t member, int64_t row) const {
    return data[1] + member * strides[1] + row * width;
  }
  LACUNA_HOST_DEVICE T* by_column(int64_t member, int64_t column) const {
    return data[2] + member * strides[2] + column * width;
  }

  /// One element of spmm on a row of tiles, from the entries alone. Tile kernels fall back on it for a result that is
  /// not finite, which may come from the zero of an absent slot times a NaN or an infinity.
  template <class Real>
  LACUNA_HOST_DEVICE Real sum_of_entries(const bool* present, const int64_t* turned_entries, int64_t member,
                                         int64_t row, int64_t line, int64_t column) const {
    const int64_t side = entries.side;
    Real total = 0;
    for (int64_t tile = entries.offsets[row]; tile < entries.offsets[row + 1]; ++tile) {
      const T* x = by_column(member, (entries.first_column(row) + entries.columns[tile]) * side) + column;
      for (int64_t i = 0; i < side; ++i) {
        const int64_t slot = turned_entries == nullptr ? (tile * side + line) * side + i
                                                       : (turned_entries[tile] * side + i) * side + line;
        if (present[slot]) total += static_cast<Real>(values(member)[slot]) * static_cast<Real>(x[i * width]);
      }
    }
    return total;
  }

  Entries entries;
  int64_t batch, width;
  T* data[3];
  int64_t strides[3];
};

namespace cuda {
void multiply_tiles(const SparseProduct& problem);
void multiply_tiny(const SparseProduct& problem);
void multiply_with_cusparse(const SparseProduct& problem);
}  // namespace cuda

/// One for each ProductKernel. In spmm, `entries` leaves rows that have none as they are.
struct ProductKernels {
  using Multiply = void (*)(const SparseProduct& product);
  Multiply rows, entries, tiles, cusparse = nullptr, tiny = nullptr;

  static const ProductKernels cpu, cuda;
};

/// For each row of a product, and each of x's channels, the search for the entry whose value times x is the best: the
/// first NaN, or else the first of the largest. Arrays are contiguous and in a compute dtype, and no size is 0.
struct WinnerSearch {
  Entries entries;
  int64_t batch, channels;
  int64_t columns;  ///< In all the matrices.
  double sign;      ///< -1 finds the smallest.
  DType dtype;
  /// [batch, 1 + nnz] and [batch, 1 + columns, channels]. The first of each is for the rows that have no entries.
  const void *values, *x;
  /// The results [batch, rows, channels], as positions in those two.
  int64_t *best_entries, *best_columns;
};

/// Reductions over the entries of each row.
struct RowReductionKernels {
  /// Without `grad`, out = softmax(x). With it, x holds a softmax and out = x * (grad - sum(grad * x)).
  /// Arrays are [batch, stored], and not empty.
  void (*softmax)(const RawArray& out, const RawArray& x, const RawArray& grad, const Entries& entries);
  void (*winners)(const WinnerSearch& search);

  static const RowReductionKernels cpu, cuda;
};

}  // namespace lacuna::detail
