#pragma once

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/random.h"

namespace lacuna::detail {

/// A layer's random weights, which are NaN under SkipInit.
Tensor uniform_within(const Shape& shape, double bound);
Tensor standard_normal(const Shape& shape);

/// A float32 master weight in the dtype of a 16-bit input. Any other mismatch is left for the op to refuse.
inline Tensor weight_for(const Tensor& x, const Tensor& weight) {
  return weight.dtype() == compute_dtype(x.dtype()) ? to(weight, x.dtype()) : weight;
}

}  // namespace lacuna::detail
