#pragma once

#include <cstdint>
#include <vector>

#include "lacuna/tensor/call.h"

// Ops that move elements into new memory without computing on them.

namespace lacuna {

/// A contiguous copy, through which gradients flow.
Tensor clone(const TensorArg& x);
/// x itself if it is contiguous, else a clone.
Tensor contiguous(const TensorArg& x);

/// x itself if nothing changes. Floats become whole numbers by dropping the fraction and saturating; NaN becomes 0.
Tensor to(const TensorArg& x, DType dtype);
Tensor to(const TensorArg& x, Device device);
Tensor to(const TensorArg& x, TensorOptions options);

/// Joins tensors along a dimension that they have.
Tensor cat(const std::vector<Tensor>& tensors, int dim = 0, SourceLocation location = SourceLocation::current());
/// Joins tensors of one shape along a new dimension.
Tensor stack(const std::vector<Tensor>& tensors, int dim = 0, SourceLocation location = SourceLocation::current());

/// `widths` holds a (before, after) pair for the last dimension, then for the one before it, and so on.
/// A negative width crops.
Tensor pad(const TensorArg& x, const std::vector<std::int64_t>& widths, double value = 0);

}  // namespace lacuna
