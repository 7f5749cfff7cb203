#pragma once

#include "lacuna/ops/loss.h"

namespace lacuna::detail {

/// Floats of one shape, dtype and device.
void require_pair(const Tensor& input, const Tensor& targets);
/// A NaN passes, and shows in the loss.
void require_probabilities(const Tensor& x, const char* op, const char* name);
Tensor reduce_elements(const Tensor& losses, Reduction reduction, DType dtype);

}  // namespace lacuna::detail
