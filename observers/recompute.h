#pragma once

#include <functional>
#include <vector>

#include "lacuna/tensor/call.h"

namespace lacuna {

/// Activation checkpointing: function(inputs), with the same gradients and hooks, but the tape keeps none of the
/// tensors that the function made. A walk that needs them calls it again, with the same random numbers, so what it
/// refers to must live until then. It is an Error if that call computes something else. A Tape lists all its ops as
/// one.
///
/// The two calls are compared by a summary of every element of the results and of the ops' saved operands. On the CPU
/// they must agree bit for bit, and the second uses as many threads as the first. On a GPU, each stretch of a tensor
/// must agree to about 0.5% of its norm, or 5% if the function computes in 16 bits. Whole numbers must agree exactly,
/// so if rounding can change a choice such as a topk, call set_deterministic(true). That comparison waits for the GPU
/// once for each checkpoint, so the replays of a CapturedStep leave it out.
Tensor checkpoint(const std::function<Tensor(const std::vector<Tensor>&)>& function, const std::vector<Tensor>& inputs,
                  SourceLocation location = SourceLocation::current());

/// Likewise with several outputs.
std::vector<Tensor> checkpoint(const std::function<std::vector<Tensor>(const std::vector<Tensor>&)>& function,
                               const std::vector<Tensor>& inputs, SourceLocation location = SourceLocation::current());

}  // namespace lacuna
