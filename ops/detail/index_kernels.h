#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// Pairs each element of `picked` [outer, count, inner] with one of `table` [outer, size, inner]. Both are contiguous.
struct Lookup {
  const char* op;
  void* table;
  void* picked;
  const std::int64_t* index;
  bool by_slice;  ///< The index is [count] rather than [outer, count, inner].
  std::int64_t outer, size, count, inner;
  DType dtype;
};

struct IndexKernels {
  void (*gather)(const Lookup& lookup);
  /// The dtype is a compute dtype.
  void (*scatter_add)(const Lookup& lookup);

  static const IndexKernels cpu, cuda;
};

struct SortKernels {
  /// Writes the positions of the best elements of each row of x [rows, length], a compute dtype, to `out` [rows, k].
  void (*best_positions)(const RawArray& out, const RawArray& x, bool largest);

  static const SortKernels cpu, cuda;
};

}  // namespace lacuna::detail
