#pragma once

#include <cstdint>

#include "lacuna/tensor/call.h"

// Ops between positions and counts. Where the result's size depends on the values, the op waits for a GPU.

namespace lacuna {

/// i64 [count, x.dim()]: the indices of the elements that are not zero, in row-major order.
Tensor nonzero(const TensorArg& x);

struct BincountOptions {
  Tensor weights = {};  ///< One for each element, to add in place of 1. They may be learned.
  std::int64_t minlength = 0;
};

/// How often each of 0, 1, 2 and so on occurs in a one-dimensional index, up to the largest that does.
Tensor bincount(const TensorArg& index, const BincountOptions& options = {});

/// i64 [..., classes], with a 1 at each of the index's positions.
Tensor one_hot(const TensorArg& index, std::int64_t classes);

}  // namespace lacuna
