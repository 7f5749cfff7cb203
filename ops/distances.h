#pragma once

#include "lacuna/tensor/call.h"

// Ops on the p-norms of vectors. p is positive, and may be infinite.

namespace lacuna {

struct NormalizeOptions {
  double p = 2;
  int dim = 1;
  double eps = 1e-12;
};

/// x over its norm along `dim`, or over eps where that is larger.
Tensor normalize(const TensorArg& x, NormalizeOptions options = {});

/// The distance from each row of a [..., M, width] to each row of b [..., N, width]: [..., M, N]. The leading
/// dimensions broadcast. Where a distance is 0, so is its gradient.
Tensor cdist(const TensorArg& a, const Tensor& b, double p = 2);

}  // namespace lacuna
