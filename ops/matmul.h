#pragma once

#include "lacuna/tensor/call.h"

namespace lacuna {

/// [..., M, K] times [..., K, N], with the leading dimensions broadcast. A vector counts as a row on the left or a
/// column on the right, and that dimension is dropped from the result.
Tensor matmul(const TensorArg& a, const Tensor& b);

/// x [..., in] times the transpose of weight [out, in], plus an optional bias [out].
/// Both may be float32 beside a 16-bit x. The weight is then rounded to that dtype, but its gradient is not.
Tensor linear(const TensorArg& x, const Tensor& weight, const Tensor& bias = {});

}  // namespace lacuna
