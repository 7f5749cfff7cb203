#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "lacuna/tensor/call.h"

// Ops that read or write at positions held in an i64 or i32 tensor on the same device. In sums and gradients, repeated
// positions accumulate. One out of range is an Error: at once on the CPU, at the next synchronisation on a GPU.

namespace lacuna {

/// For dim 1: out[i][j][k] = x[i][index[i][j][k]][k]. `index` has x's rank, and is no larger in the other dimensions.
Tensor gather(const TensorArg& x, int dim, const Tensor& index);
/// For dim 1: a copy of x with source[i][j][k] added at [i][index[i][j][k]][k]. `source` has the shape of `index`.
Tensor scatter_add(const TensorArg& x, int dim, const Tensor& index, const Tensor& source);
/// Likewise, but each element replaces the one that was there. Of several for one place, the last stays.
Tensor scatter(const TensorArg& x, int dim, const Tensor& index, const Tensor& source);

enum class Aggregation { sum, mean, max, min };

struct ScatterReduceOptions {
  bool include_self = true;  ///< Whether x's own element takes part. It stays in a place that receives nothing.
};

/// Likewise, but it combines the elements that meet. In max and min, NaN wins and ties share the gradient evenly.
/// An index that expand() made from a list is read as that list, which is much faster.
Tensor scatter_reduce(const TensorArg& x, int dim, const Tensor& index, const Tensor& source, Aggregation how,
                      ScatterReduceOptions options = {});

/// The slices of x along `dim` that a one-dimensional index lists.
Tensor index_select(const TensorArg& x, int dim, const Tensor& index);
/// A copy of x with the slices of `source` added to those.
Tensor index_add(const TensorArg& x, int dim, const Tensor& index, const Tensor& source);

struct IndexAddOptions {
  /// Its shape is the end of a slice's, such as [D]. It may be learned, and may be float32 beside 16-bit inputs.
  Tensor scaling = {};
  double alpha = 1;
};

/// x [B, ...] with alpha * scaling * source[i] added to slice index[i], for source [I, ...]. Each sum is rounded once.
Tensor scaled_index_add(const TensorArg& x, const Tensor& index, const Tensor& source,
                        const IndexAddOptions& options = {});
/// The same in place, under the rules of in_place.h. It touches only the listed slices.
Tensor scaled_index_add_(const TensorArg& x, const Tensor& index, const Tensor& source,
                         const IndexAddOptions& options = {});

/// The listed slices along dim 0 of each source, flattened and joined into one dimension.
Tensor index_select_cat(const std::vector<Tensor>& sources, const std::vector<Tensor>& indices,
                        SourceLocation location = SourceLocation::current());

struct EmbeddingOptions {
  /// Keeps the weight's gradient as the rows that were looked up. SGD and AdamW then leave the other rows at rest.
  bool sparse = false;
  std::optional<DType> dtype = {};  ///< Of the result, if not the weight's: 16 bits, for a model in mixed precision.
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

}  // namespace lacuna
