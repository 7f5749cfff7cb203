#pragma once

#include <cstdint>
#include <optional>

#include "lacuna/sparse/pattern/segment_kernels.h"

namespace lacuna::detail {

/// In c = a b, each entry of a meets the row of b that its column names. At least one pair of entries meets.
struct Meetings {
  Entries a, b;
  RawSegments by_entry, by_row;  ///< The pairs, for each entry and for each row of a.
};

/// Each pair joins an entry of a, one of b and one of c. The values of any of the three are found as sums of the
/// products of the other two, which gives c, and the gradients of a and b.
struct SparseProductSums {
  enum Matrix { kA, kB, kC };

  Meetings meetings;
  Entries c;
  Matrix result;
  DType dtype;  ///< A compute dtype.
  void* values[3] = {};
  // For a GPU.
  const int64_t* a_rows = nullptr;  ///< Each entry's row.
  int64_t most_terms = 0;           ///< Of one sum.
};

/// One matrix, with i32 offsets and columns.
struct NarrowCsr {
  RawArray offsets, columns, values;
  int64_t width;
};

struct WholeProduct {
  Buffer offsets, columns, values;  ///< Likewise.
};

namespace cuda {
/// Returns nothing if cuSPARSE declines.
std::optional<WholeProduct> multiply_with_cusparse(const NarrowCsr& a, const NarrowCsr& b);
}  // namespace cuda

struct SparseProductKernels {
  CsrBuffers (*find_pattern)(const Meetings& meetings);
  void (*find_sums)(const SparseProductSums& sums);
  std::optional<WholeProduct> (*cusparse)(const NarrowCsr& a, const NarrowCsr& b) = nullptr;

  static const SparseProductKernels cpu, cuda;
};

}  // namespace lacuna::detail
