#pragma once

#include "lacuna/tensor/call.h"

// Operands broadcast, and must have the same dtype and device: nothing is promoted. Division needs floats.

namespace lacuna {

Tensor operator+(const TensorArg& a, const Tensor& b);
Tensor operator-(const TensorArg& a, const Tensor& b);
Tensor operator*(const TensorArg& a, const Tensor& b);
Tensor operator/(const TensorArg& a, const Tensor& b);

Tensor operator+(const TensorArg& a, double b);
Tensor operator-(const TensorArg& a, double b);
Tensor operator*(const TensorArg& a, double b);
Tensor operator/(const TensorArg& a, double b);

Tensor operator+(double a, const TensorArg& b);
Tensor operator-(double a, const TensorArg& b);
Tensor operator*(double a, const TensorArg& b);
Tensor operator/(double a, const TensorArg& b);

Tensor operator-(const TensorArg& x);

}  // namespace lacuna
