#pragma once

#include <functional>
#include <vector>

#include "lacuna/tensor/call.h"

namespace lacuna {

/// Activation checkpointing: function(inputs), with the same gradients and hooks, but the tape keeps none of the
/// tensors that the function made. A walk that needs them calls it again, with the same random numbers, so what it
/// refers to must live until then. It is an Error if that call computes something else. A Tape lists all its ops as
/// one.
Tensor checkpoint(const std::function<Tensor(const std::vector<Tensor>&)>& function, const std::vector<Tensor>& inputs,
                  SourceLocation location = SourceLocation::current());

/// Likewise with several outputs.
std::vector<Tensor> checkpoint(const std::function<std::vector<Tensor>(const std::vector<Tensor>&)>& function,
                               const std::vector<Tensor>& inputs, SourceLocation location = SourceLocation::current());

}  // namespace lacuna
