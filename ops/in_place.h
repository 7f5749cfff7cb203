#pragma once

#include "lacuna/tensor/call.h"

// Ops that change their first argument, and return it. The source broadcasts to the target's shape, and may overlap it.
// Assigning to a temporary is a copy_.
// Under NoGrad they write through views and into learnable leaves. Otherwise they are recorded, and refuse both.

namespace lacuna {

/// Converts the dtype and crosses devices as needed.
Tensor copy_(const TensorArg& target, const Tensor& source);
Tensor fill_(const TensorArg& target, double value);

Tensor operator+=(const TensorArg& target, const Tensor& source);
Tensor operator-=(const TensorArg& target, const Tensor& source);
Tensor operator*=(const TensorArg& target, const Tensor& source);
Tensor operator/=(const TensorArg& target, const Tensor& source);

Tensor operator+=(const TensorArg& target, double source);
Tensor operator-=(const TensorArg& target, double source);
Tensor operator*=(const TensorArg& target, double source);
Tensor operator/=(const TensorArg& target, double source);

}  // namespace lacuna
