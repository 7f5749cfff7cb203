#pragma once

#include <vector>

#include "lacuna/tensor/call.h"

// Fused ops on the slices along dim 0 that a one-dimensional index lists. Repeats and bad indices are as in index.h.

namespace lacuna {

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

/// The listed slices of each source, flattened and joined into one dimension.
Tensor index_select_cat(const std::vector<Tensor>& sources, const std::vector<Tensor>& indices,
                        SourceLocation location = SourceLocation::current());

}  // namespace lacuna
