#pragma once

#include "lacuna/sparse/attention/call.h"

// Kernels find a row's delta from its output. In 16 bits that was rounded, so the gradients of the row's scores do not
// quite add up to 0. Most inputs hardly notice. But ALiBi's slopes multiply the rest by the distances, and a bias by
// key, such as a running sum of gates, adds it up over all the rows.

namespace lacuna::detail {

/// Whether the gradient of one of those is wanted.
bool needs_exact_deltas(const AttentionInputs& inputs, const AttentionInputs& wanted);

/// The route on which a GPU's tiles add up each delta for themselves, if this one can be turned into it. The result
/// never has the computed variant, which finds no gradient for ALiBi's slopes.
Route summing_deltas(Route route, Device device);

/// For the other routes. It attends again in float32, and adds the deltas' errors to `lse_grad`, which kernels subtract
/// from them.
Tensor with_rounding_of_deltas(const Tensor& lse_grad, const AttentionCall& call, const AttentionInputs& inputs,
                               const Tensor& out, const Tensor& out_grad);

}  // namespace lacuna::detail
