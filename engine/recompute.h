#pragma once

#include <functional>
#include <vector>

#include "lacuna/tensor/call.h"

namespace lacuna {

/// Activation checkpointing: function(inputs) as one node, which keeps none of the tensors in between. Its rule calls
/// the function again, with the same random numbers, so what the function refers to must live until then. Gradients
/// also reach the learnable tensors that it uses but is not passed, such as a module's parameters.
Tensor checkpoint(const std::function<Tensor(const std::vector<Tensor>&)>& function, const std::vector<Tensor>& inputs,
                  SourceLocation location = SourceLocation::current());

/// Likewise with several outputs.
std::vector<Tensor> checkpoint(const std::function<std::vector<Tensor>(const std::vector<Tensor>&)>& function,
                               const std::vector<Tensor>& inputs, SourceLocation location = SourceLocation::current());

}  // namespace lacuna
