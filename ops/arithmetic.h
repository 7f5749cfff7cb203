#pragma once

#include "lacuna/tensor/call.h"

// Operands broadcast, and must have the same dtype and device: nothing is promoted. Division needs floats.
// But beside 16 bits, an operand may be float32 if it is a leaf or is broadcast, as parameters are. The result has 16
// bits.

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

// For whole numbers. As in Python, the quotient is rounded down, so the remainder has the sign of b. A b of 0 is an
// Error, and to see that, a tensor b waits for its GPU.
Tensor floor_divide(const TensorArg& a, const Tensor& b);
Tensor floor_divide(const TensorArg& a, double b);
Tensor remainder(const TensorArg& a, const Tensor& b);
Tensor remainder(const TensorArg& a, double b);
inline Tensor operator%(const TensorArg& a, const Tensor& b) { return remainder(a, b); }
inline Tensor operator%(const TensorArg& a, double b) { return remainder(a, b); }

}  // namespace lacuna
