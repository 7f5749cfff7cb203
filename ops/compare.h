#pragma once

#include "lacuna/tensor/call.h"

// Elementwise tests, which give boolean tensors. Tensor has no ==, which readers would take for one answer.

namespace lacuna {

Tensor eq(const TensorArg& a, const Tensor& b);
Tensor ne(const TensorArg& a, const Tensor& b);
Tensor operator<(const TensorArg& a, const Tensor& b);
Tensor operator<=(const TensorArg& a, const Tensor& b);
Tensor operator>(const TensorArg& a, const Tensor& b);
Tensor operator>=(const TensorArg& a, const Tensor& b);

Tensor eq(const TensorArg& a, double b);
Tensor ne(const TensorArg& a, double b);
Tensor operator<(const TensorArg& a, double b);
Tensor operator<=(const TensorArg& a, double b);
Tensor operator>(const TensorArg& a, double b);
Tensor operator>=(const TensorArg& a, double b);

Tensor isnan(const TensorArg& x);
Tensor isfinite(const TensorArg& x);

/// And, or and not, of boolean tensors.
Tensor operator&(const TensorArg& a, const Tensor& b);
Tensor operator|(const TensorArg& a, const Tensor& b);
Tensor operator~(const TensorArg& x);

/// Whether the shapes and all the elements are the same.
bool equal(const TensorArg& a, const Tensor& b);

}  // namespace lacuna
