#pragma once

#include "lacuna/tensor/call.h"

// Copies of x with source[i][j][k] sent to [i][index[i][j][k]][k], for dim 1. The arguments are those of scatter_add.

namespace lacuna {

/// Each element replaces the one that was there. Of several for one place, the last stays.
Tensor scatter(const TensorArg& x, int dim, const Tensor& index, const Tensor& source);

enum class Aggregation { sum, mean, max, min };

struct ScatterReduceOptions {
  bool include_self = true;  ///< Whether x's own element takes part. It stays in a place that receives nothing.
};

/// Combines the elements that meet at a place. In max and min, NaN wins and ties share the gradient evenly.
/// An index that expand() made from a list is read as that list, which is much faster.
Tensor scatter_reduce(const TensorArg& x, int dim, const Tensor& index, const Tensor& source, Aggregation how,
                      ScatterReduceOptions options = {});

}  // namespace lacuna
