#pragma once

#include "lacuna/tensor/call.h"

// Reductions over some dimensions, or over all if none is given.

namespace lacuna {

struct ReduceOptions {
  bool keepdim = false;  ///< Keeps the reduced dimensions, with size 1.
};

struct VarianceOptions {
  bool keepdim = false;
  double correction = 1;  ///< The sum of squares is divided by the count less this.
};

/// Whole numbers and booleans add up to i64.
Tensor sum(const TensorArg& x);
Tensor sum(const TensorArg& x, const Dims& dims, ReduceOptions options = {});
Tensor mean(const TensorArg& x);
Tensor mean(const TensorArg& x, const Dims& dims, ReduceOptions options = {});
Tensor var(const TensorArg& x, const Dims& dims = {}, VarianceOptions options = {});
/// log(sum(exp(x))), without overflow.
Tensor logsumexp(const TensorArg& x, const Dims& dims = {}, ReduceOptions options = {});

/// NaN wins, and ties share the gradient evenly. An Error over no elements.
Tensor amax(const TensorArg& x, const Dims& dims = {}, ReduceOptions options = {});
Tensor amin(const TensorArg& x, const Dims& dims = {}, ReduceOptions options = {});
/// The first position that holds the extreme, as i64. Over several dimensions, positions count in row-major order.
Tensor argmax(const TensorArg& x, const Dims& dims = {}, ReduceOptions options = {});
Tensor argmin(const TensorArg& x, const Dims& dims = {}, ReduceOptions options = {});

/// Each element plus those before it along `dim`. Whole numbers and booleans add up to i64.
Tensor cumsum(const TensorArg& x, int dim);

/// Whether all elements, or any, are not zero.
Tensor all(const TensorArg& x, const Dims& dims = {}, ReduceOptions options = {});
Tensor any(const TensorArg& x, const Dims& dims = {}, ReduceOptions options = {});

}  // namespace lacuna
