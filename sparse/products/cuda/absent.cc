// The GPU kernels of a build without CUDA. They are never called, since no Device can name a GPU there.

#include "lacuna/sparse/products/kernels.h"

namespace lacuna::detail {

const ProductKernels ProductKernels::cuda{};
const SparseSoftmaxKernels SparseSoftmaxKernels::cuda{};

}  // namespace lacuna::detail
