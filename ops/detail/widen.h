#pragma once

#include <algorithm>
#include <cmath>

#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/tensor.h"

// How ops treat the 16-bit dtypes.

namespace lacuna::detail {

/// The dtype in which x reaches a kernel. GPU kernels read 16-bit types; the CPU's are given float32 copies.
inline DType kernel_dtype(const Tensor& x) { return x.device().is_cpu() ? compute_dtype(x.dtype()) : x.dtype(); }

/// Checks an optional weight or bias: it has x's device, and x's dtype or, beside a 16-bit x, float32.
void require_parameter_for(const Tensor& x, const Tensor& parameter, const char* name, const Shape& shape);

/// Whether both are defined, and `wide` is float32 and `narrow` has 16 bits.
bool is_float32_beside(const Tensor& wide, const Tensor& narrow);

/// A contiguous copy, which is not recorded. Inside fuse() it is traced.
Tensor converted(const Tensor& x, TensorOptions options);

/// to(x, compute_dtype), which leaves an undefined tensor as it is.
Tensor widened(const Tensor& x);

/// A power of two to multiply numbers by, so that the sum of their squares overflows only if that over `divisor` does.
inline double headroom(double divisor) {
  return std::ldexp(1.0, -1 - std::ilogb(std::clamp(divisor, 1.0, 0x1p63)) / 2);
}

/// The sum over dim 0 of a matrix, rounded once, to `dtype`.
Tensor sum_rows(const Tensor& x, DType dtype);

}  // namespace lacuna::detail
