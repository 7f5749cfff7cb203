#pragma once

#include <functional>
#include <vector>

#include "lacuna/engine/record.h"

namespace lacuna::detail {

using Definition = std::function<Tensor(const std::vector<Tensor>& inputs)>;

/// The gradients of a fused op, found by differentiating its definition in simple ops. Unlike those of its kernel,
/// they can be differentiated again. The op must have saved its `input_count` inputs first, in order.
std::vector<Tensor> differentiate_definition(const RuleContext& context, int input_count, const Definition& definition);

}  // namespace lacuna::detail
