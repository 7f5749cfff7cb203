#pragma once

#include "lacuna/tensor/call.h"

// Ops that take each element from one input or another. A NaN in the input not taken does not spread.

namespace lacuna {

/// `condition` is boolean, and all three broadcast.
Tensor where(const TensorArg& condition, const Tensor& yes, const Tensor& no);
Tensor where(const TensorArg& condition, const Tensor& yes, double no);
Tensor where(const TensorArg& condition, double yes, const Tensor& no);
Tensor masked_fill(const TensorArg& x, const Tensor& mask, double value);

}  // namespace lacuna
