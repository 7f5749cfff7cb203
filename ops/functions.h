#pragma once

#include "lacuna/tensor/call.h"

// Elementwise functions. abs, sign, floor and round take any dtype; the others need floats.

namespace lacuna {

Tensor abs(const TensorArg& x);
Tensor sign(const TensorArg& x);
Tensor floor(const TensorArg& x);
/// Halves go to the even neighbour.
Tensor round(const TensorArg& x);
Tensor exp(const TensorArg& x);
Tensor expm1(const TensorArg& x);
Tensor log(const TensorArg& x);
Tensor log1p(const TensorArg& x);
Tensor sqrt(const TensorArg& x);
Tensor rsqrt(const TensorArg& x);
Tensor sin(const TensorArg& x);
Tensor cos(const TensorArg& x);
Tensor erf(const TensorArg& x);
Tensor pow(const TensorArg& base, double exponent);
Tensor pow(const TensorArg& base, const Tensor& exponent);

}  // namespace lacuna
