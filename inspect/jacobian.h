#pragma once

#include <vector>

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

/// The Jacobian times v, which is like x: how fast `out` changes as x moves along v. It takes two walks, and needs
/// rules that have second derivatives.
Tensor jvp(const TensorArg& out, const Tensor& x, const Tensor& v, JacobianOptions options = {});
/// Likewise as several tensors move at once, each along its own v.
Tensor jvp(const TensorArg& out, const std::vector<Tensor>& xs, const std::vector<Tensor>& vs,
           JacobianOptions options = {});

/// The Hessian of an `out` with one element, times v. The result is like x, and takes two walks.
Tensor hvp(const TensorArg& out, const Tensor& x, const Tensor& v, JacobianOptions options = {});
/// Likewise for the Hessian in several tensors, with one result for each.
std::vector<Tensor> hvp(const TensorArg& out, const std::vector<Tensor>& xs, const std::vector<Tensor>& vs,
                        JacobianOptions options = {});

}  // namespace lacuna
