#pragma once

#include "lacuna/tensor/call.h"

namespace lacuna::detail {

/// Whether a product that makes x's rows so wide can add this tensor as it writes them.
bool can_add_in_product(const Tensor& residual, const Tensor& x, std::int64_t width);

/// residual + linear(x, weight, bias), as one op where it can be. The residual may be undefined.
Tensor linear_plus(const Tensor& residual, const TensorArg& x, const Tensor& weight, const Tensor& bias);

}  // namespace lacuna::detail
