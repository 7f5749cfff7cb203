#pragma once

#include "lacuna/tensor/call.h"

// Elementwise functions. abs, sign, floor, round, maximum, minimum and clamp take any dtype; the others need floats.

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

/// NaN wins. Equal inputs share the gradient evenly.
Tensor maximum(const TensorArg& a, const Tensor& b);
Tensor minimum(const TensorArg& a, const Tensor& b);
/// Either bound may be infinite.
Tensor clamp(const TensorArg& x, double low, double high);

}  // namespace lacuna
