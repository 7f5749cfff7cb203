#pragma once

#include "lacuna/tensor/call.h"

namespace lacuna {

/// A line that is all -inf gives zeros and a zero gradient.
Tensor softmax(const TensorArg& x, int dim = -1);
/// A line that is all -inf stays so.
Tensor log_softmax(const TensorArg& x, int dim = -1);

}  // namespace lacuna
