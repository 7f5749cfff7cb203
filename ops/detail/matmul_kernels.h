#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// A batch of matrices, as BLAS takes it.
struct Matrices {
  const void* data;
  DType dtype;
  bool column_major;
  int64_t pitch;  ///< From one row to the next, or one column if column_major.
  int64_t batch_stride;
};

/// out [batch, m, n], which is contiguous, becomes a [batch, m, k] times b [batch, k, n]. No size is 0.
struct Product {
  Tensor out;  ///< In the dtype of the others, or in their compute dtype.
  Matrices a, b;
  int64_t batch, m, n, k;
  DType dtype;    ///< That of a and b. On the CPU one may be float32 beside 16 bits, and is rounded if that is quicker.
  Tensor bias;    ///< If defined, a contiguous [n] in the kernel dtype, to add to each row. Then the batch is 1.
  Tensor addend;  ///< If defined, it is like `out`, and is added too.
  Tensor gelu;    ///< If defined, it is like `out` and gets gelu_tanh of it. Only on a GPU, and with a bias.
};

struct MatmulKernels {
  void (*multiply)(const Product& product);

  static const MatmulKernels cpu, cuda;
};

/// For the CPU, when `a` has so few rows that the time goes on reading `b`. That is read in place, and is
/// not f64. The rest are float32, `a` is contiguous, and there is no addend.
void multiply_few_rows(const Product& product);

}  // namespace lacuna::detail
