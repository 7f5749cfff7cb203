#pragma once

#include <vector>

#include "lacuna/nn/optimizers.h"

namespace lacuna::detail {

/// For matrices of one shape and their momenta before this step, the directions [count, rows, columns] in which Muon
/// moves them. It changes nothing. The gradients are first multiplied by `factor`, if that is defined.
Tensor muon_directions(const std::vector<Tensor>& grads, const std::vector<Tensor>& momenta, const Tensor& factor,
                       const nn::MuonOptions& options);

/// What the learning rate is multiplied by for a matrix of that shape.
double muon_rate_scale(const Shape& matrix, const nn::MuonOptions& options);

}  // namespace lacuna::detail
