#pragma once

#include "lacuna/sparse/products/dispatch.h"

namespace lacuna::detail {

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
  const std::int64_t* turned_entries = nullptr;
};

}  // namespace lacuna::detail
