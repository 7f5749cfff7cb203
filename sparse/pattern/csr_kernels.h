#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/portable.h"

namespace lacuna::detail {

/// A pattern, or the layout of a BlockPattern, as plain arrays on one device.
struct Entries {
  /// Columns too are counted through all the matrices: this is where those of a row's matrix begin.
  LACUNA_HOST_DEVICE std::int64_t first_column(std::int64_t row) const {
    return rows == height ? 0 : row / height * width;
  }
  LACUNA_HOST_DEVICE std::int64_t stored() const { return nnz * side * side; }

  const std::int64_t* offsets;
  const std::int32_t* columns;
  std::int64_t rows, nnz;  ///< In all the matrices.
  std::int64_t height, width;
  int side;  ///< Of the tile that each entry stands for.
};

/// The arrays of a TransposedCsr. The offsets are zero at first.
struct TransposedEntries {
  std::int64_t* offsets;
  std::int64_t offset_count;
  std::int32_t* rows;
  std::int64_t* entries;
};

/// No output is empty.
struct CsrKernels {
  void (*transpose)(const TransposedEntries& out, const Entries& csr);
  void (*find_rows)(std::int64_t* out, const Entries& csr);
  void (*order_rows)(std::int64_t* out, const Entries& csr, std::int64_t longest);

  [[gnu::weak]] static const CsrKernels cpu, cuda;
};

}  // namespace lacuna::detail
