#pragma once

#include <cstdint>

#include "lacuna/tensor/dtype.h"

namespace lacuna::detail::cuda {

/// out [m, n] = x [m, k] times the transpose of weight [n, k], plus bias [n] and addend [m, n] unless they are null.
/// All have one 16-bit dtype, and the rows of x and of the weight are made of aligned packs.
struct FewRows {
  static constexpr int kPack = 8;

  void* out;
  const void *x, *weight, *bias, *addend;
  int64_t x_pitch, weight_pitch, n;
  int m, k;
  DType dtype;
};

void multiply(const FewRows& product);

}  // namespace lacuna::detail::cuda
