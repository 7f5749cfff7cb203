#pragma once

#include "lacuna/tensor/call.h"

namespace lacuna {

/// The weight and the bias are optional, have shape [width], and may be float32 beside a 16-bit input.
struct NormOptions {
  Tensor weight = {};
  Tensor bias = {};
  double eps = 1e-5;
};

/// (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, along the last dimension of x [..., width].
Tensor layer_norm(const TensorArg& x, const NormOptions& options = {});
/// x / sqrt(mean(x^2) + eps) * weight + bias, likewise.
Tensor rms_norm(const TensorArg& x, const NormOptions& options = {});

// In these two, the order p of the norm is positive, and may be infinite.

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
