#pragma once

#include "lacuna/tensor/call.h"
#include "lacuna/tensor/random.h"

namespace lacuna {

/// Sets each element to 0 with probability p, and divides the others by 1 - p. No mask is stored: the gradient draws
/// it again. With p = 0 it returns x itself, and draws nothing.
Tensor dropout(const TensorArg& x, double p, Generator& generator = default_generator());

}  // namespace lacuna
