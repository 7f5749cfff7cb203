#pragma once

#include "lacuna/sparse/attention/kernels/heads.h"

namespace lacuna::detail {

struct RowMoveKernels {
  /// Row i of each head of `to` becomes row sources[i] of `from`, or row 0 where that is negative. The arrays count in
  /// elements of this many bytes. A row has 1, 4 or 8 bytes, or a multiple of 16.
  void (*move)(const Heads& to, const Heads& from, const int32_t* sources, int64_t element_bytes);

  static const RowMoveKernels cpu, cuda;
};

/// Where row `index` of the head with this number begins, in bytes.
LACUNA_HOST_DEVICE char* row_bytes(const Heads& array, int64_t head, int64_t index, int64_t element_bytes) {
  const int64_t batch = head / array.heads;
  return static_cast<char*>(array.data) +
         element_bytes *
             (batch * array.batch_stride + (head - batch * array.heads) * array.head_stride + index * array.row_stride);
}

}  // namespace lacuna::detail
