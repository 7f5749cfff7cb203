#pragma once

#include "examples/protein_contacts/family.h"

namespace protein_contacts {

/// Maps [L, L] that need no training: the norm of each pair of positions' block in a matrix over positions and letters.
struct Baselines {
  Tensor covariance;
  /// Inverting tells the pairs that are coupled from those that only share a neighbour.
  Tensor inverse_covariance;
};

Baselines find_baselines(const Tensor& alignment, const Tensor& weights);

}  // namespace protein_contacts
