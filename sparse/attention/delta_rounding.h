#pragma once

#include "lacuna/sparse/attention/call.h"

namespace lacuna::detail {

/// Kernels find a row's delta from its output. In 16 bits that was rounded, so the gradients of the row's scores do not
/// quite add up to 0. Most inputs hardly notice. But ALiBi's slopes multiply the rest by the distances, and a bias by
/// key, such as a running sum of gates, adds it up over all the rows. If one of these is `wanted`, this attends again
/// in float32, and adds the deltas' errors to `lse_grad`, which kernels subtract from them.
Tensor with_rounding_of_deltas(const Tensor& lse_grad, const AttentionCall& call, const AttentionInputs& inputs,
                               const Tensor& out, const Tensor& out_grad, const AttentionInputs& wanted);

}  // namespace lacuna::detail
