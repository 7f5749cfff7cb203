#pragma once

#include "lacuna/ops/detail/formulas.h"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// For a GPU, where a fused kernel that wrote the two gradients side by side would compute each twice.
struct GateKernels {
  /// Each row of `hidden` is a gate and then a value, and `products` has the gradient of activation(gate) * value. It
  /// gets that product itself. The activation is gelu, gelu_tanh or silu, and all the arrays are contiguous.
  void (*backward)(Formula activation, const RawArray& hidden_grad, const RawArray& products, const RawArray& hidden);

  static const GateKernels cuda;
};

}  // namespace lacuna::detail
