#pragma once

#include <vector>

#include "lacuna/tensor/call.h"

namespace lacuna {

struct BackwardOptions {
  Tensor seed = {};           ///< The gradient of `out`. It may be left out if `out` has one element.
  bool retain_graph = false;  ///< Keeps what the nodes saved, for another walk.
};

/// Adds the gradient of `out` to the grad() of every learnable leaf behind it. If it throws, no grad() has changed.
void backward(const TensorArg& out, const BackwardOptions& options = {});

struct GradOptions {
  Tensor seed = {};
  bool retain_graph = false;
  bool create_graph = false;  ///< Records the walk, so that the gradients can be differentiated. It retains the graph.
};

/// Returns the gradient of `out` for each input (zeros where it does not depend on one), and changes no grad().
std::vector<Tensor> grad(const TensorArg& out, const std::vector<Tensor>& inputs, const GradOptions& options = {});

}  // namespace lacuna
