#pragma once

#include <cstdint>
#include <vector>

#include "lacuna/tensor/call.h"

// Ops whose result shares its input's memory. Negative dims count from the last.

namespace lacuna {

/// One size may be -1. It copies if the strides allow no view.
Tensor reshape(const TensorArg& x, const Shape& shape);
/// Merges the dimensions from `first` to `last`.
Tensor flatten(const TensorArg& x, int first = 0, int last = -1);
Tensor unsqueeze(const TensorArg& x, int dim);
/// The dimension's size must be 1.
Tensor squeeze(const TensorArg& x, int dim);
Tensor transpose(const TensorArg& x, int a, int b);
Tensor permute(const TensorArg& x, const Dims& order);
/// Broadcasts without copying; a size of -1 is kept.
Tensor expand(const TensorArg& x, const Shape& shape);

/// As in Python, negative bounds count from the end, and bounds beyond it are clamped. The step is positive.
Tensor slice(const TensorArg& x, int dim, std::int64_t begin, std::int64_t end, std::int64_t step = 1);
/// One position along a dimension, which is dropped.
Tensor select(const TensorArg& x, int dim, std::int64_t index);
/// Pieces of one size; the last may be shorter.
std::vector<Tensor> split(const TensorArg& x, std::int64_t size, int dim = 0);
std::vector<Tensor> split_with_sizes(const TensorArg& x, const std::vector<std::int64_t>& sizes, int dim = 0);
/// What select gives for each position along a dimension.
std::vector<Tensor> unbind(const TensorArg& x, int dim = 0);

/// The same elements as a constant: no gradient flows through it.
Tensor detach(const TensorArg& x);

}  // namespace lacuna
