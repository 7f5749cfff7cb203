#pragma once

#include <functional>
#include <vector>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

using Activation = std::function<Tensor(const Tensor&)>;

/// Whether it is one of the library's functions that feed_forward can compute again.
bool is_known(const Activation& activation);

/// down(activation(up(x))) or down(activation(gate(x)) * up(x)) as one op, which keeps only x and its projections.
/// `layers` has the weight and the optional bias of each layer in turn: up and down, or gate, up and down. An up
/// with twice the rows that down takes holds the gate's first. The residual, if defined, is added to the result.
Tensor feed_forward(const Tensor& x, const std::vector<Tensor>& layers, const Activation& activation,
                    const Tensor& residual = {});

}  // namespace lacuna::detail
