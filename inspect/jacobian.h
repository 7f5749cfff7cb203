#pragma once

#include "lacuna/tensor/call.h"

namespace lacuna {

struct JacobianOptions {
  bool create_graph = false;  ///< Lets the result be differentiated.
};

/// The slope of each element of `out` in each element of x: [out's shape..., x's shape...]. It walks the tape once for
/// each element of `out`, frees nothing, and changes no grad().
Tensor jacobian(const TensorArg& out, const Tensor& x, JacobianOptions options = {});

/// The second derivatives of an `out` with one element: [x's shape..., x's shape...].
Tensor hessian(const TensorArg& out, const Tensor& x, JacobianOptions options = {});

}  // namespace lacuna
