#pragma once

#include <cstdint>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// How a file stores one number, and the dtype that it loads as.
struct StoredType {
  char kind;  ///< NumPy's: f, i, u or b.
  std::int64_t size;
  DType dtype;
};

/// The contiguous tensor's memory begins with little-endian elements of that type, and is made to hold its own.
/// Returns false for a uint64 that i64 lacks.
[[nodiscard]] bool widen_in_place(const Tensor& x, const StoredType& stored);

}  // namespace lacuna::detail
