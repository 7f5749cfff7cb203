// The GPU kernels of a build without CUDA. They are never called, since no Device can name a GPU there.

#include "lacuna/sparse/products/kernels.h"
#include "lacuna/sparse/products/sparse_product_kernels.h"
#include "lacuna/sparse/products/winner_kernels.h"

namespace lacuna::detail {

const ProductKernels ProductKernels::cuda{};
const SparseProductKernels SparseProductKernels::cuda{};
const SparseSoftmaxKernels SparseSoftmaxKernels::cuda{};
const WinnerKernels WinnerKernels::cuda{};

}  // namespace lacuna::detail
