#pragma once

#include <cmath>

#include "tests/support/checks.h"

namespace lacuna::test {

inline Tensor dense_weights(const Tensor& q, const Tensor& k, const Tensor& sees) {
  return softmax(where(sees, matmul(q, transpose(k, -2, -1)) / std::sqrt(q.size(-1)), -kInf));
}

inline Tensor leaf(const Shape& shape, Device device, DType dtype = DType::f64) {
  return randn(shape, {dtype, device}).requires_grad(true);
}

}  // namespace lacuna::test
