#pragma once

#include "lacuna/tensor/detail/raw.h"

// Where the positions run in a function's input and output, unless the user says.

namespace lacuna::detail {

/// Floats are [..., positions, width], and token ids are [..., positions].
inline int usual_input_dim(const Tensor& x) { return is_floating_point(x.dtype()) && x.dim() >= 2 ? -2 : -1; }

/// The output has a width too, unless it is just one number for each position of x.
inline int usual_output_dim(const Tensor& out, const Tensor& x, int input_dim) {
  const int dims_after = (input_dim < 0 ? 0 : x.dim()) - input_dim - 1;
  return out.dim() < 2 || out.shape() == leading(x.shape(), dims_after) ? -1 : -2;
}

}  // namespace lacuna::detail
