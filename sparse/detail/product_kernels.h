#pragma once

#include "lacuna/sparse/detail/dispatch.h"
#include "lacuna/sparse/detail/row_plan.h"

// The kernels of sddmm, spmm and the sparse softmax. They see CSR as block storage with tiles of side 1.

namespace lacuna::detail {

/// A pattern, or the layout of a BlockPattern, as plain arrays on one device.
struct Entries {
  const std::int64_t* offsets;
  const std::int32_t* columns;
  std::int64_t rows, nnz;  ///< In all the matrices.
  std::int64_t height, width;
  int side;

  static Entries of(const PatternImpl& pattern, int side, Device device) {
    const Csr& csr = pattern.csr(device);
    return {csr.offsets.data<std::int64_t>(),
            csr.columns.data<std::int32_t>(),
            pattern.row_count(),
            pattern.nnz,
            pattern.height,
            pattern.width,
            side};
  }

  /// Columns too are counted through all the matrices: this is where those of a row's matrix begin.
  LACUNA_HOST_DEVICE std::int64_t first_column(std::int64_t row) const {
    return rows == height ? 0 : row / height * width;
  }
  LACUNA_HOST_DEVICE std::int64_t stored() const { return nnz * side * side; }
};

/// sddmm writes `values`, and spmm writes `by_row`. No size is 0. Each member of a batch is contiguous and aligned to
/// 32 bytes, though the batch's stride may be 0; the width is a multiple of 16, or of 8 for CSR on a GPU.
struct SparseProduct {
  Product product;
  ProductKernel kernel;
  const PatternImpl& pattern;
  Entries entries;
  Tensor values;     ///< [batch, stored]
  Tensor by_row;     ///< [batch, rows * side, width]
  Tensor by_column;  ///< [batch, columns * side, width]
};

/// The same as plain pointers.
template <class T>
struct ProductArrays {
  explicit ProductArrays(const SparseProduct& p)
      : entries(p.entries),
        batch(p.values.size(0)),
        width(p.by_row.size(2)),
        data{static_cast<T*>(p.values.data_ptr()), static_cast<T*>(p.by_row.data_ptr()),
             static_cast<T*>(p.by_column.data_ptr())},
        strides{p.values.strides()[0], p.by_row.strides()[0], p.by_column.strides()[0]} {}

  LACUNA_HOST_DEVICE T* values(std::int64_t member) const { return data[0] + member * strides[0]; }
  LACUNA_HOST_DEVICE T* by_row(std::int64_t member, std::int64_t row) const {
    return data[1] + member * strides[1] + row * width;
  }
  LACUNA_HOST_DEVICE T* by_column(std::int64_t member, std::int64_t column) const {
    return data[2] + member * strides[2] + column * width;
  }

  Entries entries;
  std::int64_t batch, width;
  T* data[3];
  std::int64_t strides[3];
};

struct ProductKernels {
  void (*multiply)(const SparseProduct& product);

  static const ProductKernels cpu, cuda;
};

/// Tensors are contiguous, [batch, stored], and not empty.
struct SparseSoftmaxKernels {
  /// Without `grad`, out = softmax(x). With it, x holds a softmax and out = x * (grad - sum(grad * x)).
  void (*run)(const Tensor& out, const Tensor& x, const Tensor& grad, const Entries& entries);

  static const SparseSoftmaxKernels cpu, cuda;
};

}  // namespace lacuna::detail
