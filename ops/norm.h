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

}  // namespace lacuna
