#pragma once

#include <cstdint>
#include <vector>

#include "lacuna/tensor/call.h"

// Ops that read or add at positions held in an i64 or i32 tensor on the same device. Repeated positions accumulate,
// forward and backward. A position out of range is an Error: at once on the CPU, at the next synchronisation on a GPU.

namespace lacuna {

/// For dim 1: out[i][j][k] = x[i][index[i][j][k]][k]. `index` has x's rank, and is no larger in the other dimensions.
Tensor gather(const TensorArg& x, int dim, const Tensor& index);
/// For dim 1: a copy of x with source[i][j][k] added at [i][index[i][j][k]][k]. `source` has the shape of `index`.
Tensor scatter_add(const TensorArg& x, int dim, const Tensor& index, const Tensor& source);

/// The slices of x along `dim` that a one-dimensional index lists.
Tensor index_select(const TensorArg& x, int dim, const Tensor& index);
/// A copy of x with the slices of `source` added to those.
Tensor index_add(const TensorArg& x, int dim, const Tensor& index, const Tensor& source);

struct EmbeddingOptions {
  /// Keeps the weight's gradient as the rows that were looked up. SGD and AdamW then leave the other rows at rest.
  bool sparse = false;
};

/// The rows of `weight` [count, width] for an index of any shape [...]: [..., width].
Tensor embedding(const TensorArg& index, const Tensor& weight, EmbeddingOptions options = {});

struct TableRows {
  Tensor indices = {};  ///< i64 [count]
  Tensor values = {};   ///< [count, width]
};

/// The rows of a matrix that are not all zeros, in order, as constants. For a sparse gradient it costs only what those
/// hold. Their number is not known before, so this waits for a GPU.
TableRows nonzero_rows(const TensorArg& x);

/// NumPy's x[i, j, ...]. The indices broadcast, and their shape takes the place of as many of x's first dimensions.
Tensor take(const TensorArg& x, const std::vector<Tensor>& indices);

struct TopKOptions {
  int dim = -1;
  bool largest = true;
};

struct TopK {
  Tensor values = {};
  Tensor indices = {};
};

/// The k largest or smallest elements, best first. Ties go to the lower index, and NaN counts as the largest.
TopK topk(const TensorArg& x, std::int64_t k, TopKOptions options = {});

}  // namespace lacuna
