#pragma once

#include "lacuna/sparse/attention/fused.h"

// Attention on a pattern whose well-filled tiles go to a tile kernel, and whose other entries to the row kernel.

namespace lacuna::detail {

FusedAttention::Forward mixed_forward(const FusedAttention& call, const std::vector<Tensor>& inputs);
std::vector<Tensor> mixed_backward(const FusedAttention& call, const RuleContext& context);

}  // namespace lacuna::detail
