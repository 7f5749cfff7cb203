#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/portable.h"

namespace lacuna::detail {

/// A pattern, or the layout of a BlockPattern, as plain arrays on one device.
struct Entries {
  /// Columns too are counted through all the matrices: this is where those of a row's matrix begin.
  LACUNA_HOST_DEVICE int64_t first_column(int64_t row) const { return rows == height ? 0 : row / height * width; }
  LACUNA_HOST_DEVICE int64_t stored() const { return nnz * side * side; }

  const int64_t* offsets;
  const int32_t* columns;
  int64_t rows, nnz;  ///< In all the matrices.
  int64_t height, width;
  int side;  ///< Of the tile that each entry stands for.
};

}  // namespace lacuna::detail
