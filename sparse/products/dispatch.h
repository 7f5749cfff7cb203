#pragma once

#include "lacuna/sparse/products.h"
#include "lacuna/sparse/products/kernels.h"

// Chooses a kernel for sddmm or spmm, and calls it.

namespace lacuna::detail {

/// The side of the tiles into which the tile kernels cut a CsrTensor.
int product_tile(const Pattern& pattern);

/// The kernel that is forced, if it can run, or else the best for the dense operand x.
/// The block size is 0 for a CsrTensor.
ProductKernel choose_product_kernel(PatternProduct product, const Pattern& pattern, int block_size, const Tensor& x,
                                    ProductKernel forced);

/// One product with checked arguments, which the tape does not see. It lays tensors out as the kernels need them.
struct RawProduct {
  /// Returns [batch..., stored].
  Tensor sddmm(const Tensor& a, const Tensor& b) const;
  /// Takes values [..., stored].
  Tensor spmm(const Tensor& values, const Tensor& x) const;

  ProductKernel kernel;
  Pattern layout;  ///< The pattern itself if the side is 1.
  int side;
  Shape batch;  ///< The result's dimensions before the pattern's.
  Shape shape;  ///< The pattern's.
  // As in SparseProduct.
  const bool* present = nullptr;
  const int64_t* turned_entries = nullptr;
};

}  // namespace lacuna::detail
