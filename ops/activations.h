#pragma once

#include "lacuna/tensor/call.h"

namespace lacuna {

/// The gradient at 0 is 0.
Tensor relu(const TensorArg& x);
Tensor leaky_relu(const TensorArg& x, double negative_slope = 0.01);
/// x above 0, and alpha * (exp(x) - 1) below.
Tensor elu(const TensorArg& x, double alpha = 1);
Tensor sigmoid(const TensorArg& x);
Tensor tanh(const TensorArg& x);
/// x * sigmoid(x).
Tensor silu(const TensorArg& x);
/// log(1 + exp(x)).
Tensor softplus(const TensorArg& x);
/// x times the probability that a standard normal is below x.
Tensor gelu(const TensorArg& x);
/// GELU by the tanh approximation that GPT-2 uses.
Tensor gelu_tanh(const TensorArg& x);

}  // namespace lacuna
