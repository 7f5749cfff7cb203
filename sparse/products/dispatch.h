#pragma once

#include "lacuna/sparse/products.h"
#include "lacuna/sparse/products/kernels.h"

// Every choice between the kernels of sddmm and spmm, and the figures behind it.

namespace lacuna::detail {

/// The side of the tiles into which the tile kernels cut a CsrTensor.
int product_tile(const Pattern& pattern);

/// The kernel that is forced, if it can run, or else the best for the dense operand x.
/// The block size is 0 for a CsrTensor.
ProductKernel choose_product_kernel(Product product, const Pattern& pattern, int block_size, const Tensor& x,
                                    ProductKernel forced);

}  // namespace lacuna::detail
