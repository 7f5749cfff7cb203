#include "lacuna/ops/softmax.h"

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

Tensor as_rows(const Tensor& x, int dim) { return packed(transposed(x, dim, -1), kernel_dtype(x)); }
Tensor from_rows(const Tensor& rows, int dim, DType dtype) { return owning(packed(transposed(rows, dim, -1), dtype)); }

Tensor normalise(const Tensor& x, int dim, SoftmaxResult result) {
  require_float(x, "x");
  const Tensor rows = as_rows(x, wrap_dim(dim, x.shape())), out = empty_like(rows);
  if (out.numel() > 0) kernels<SoftmaxKernels>(x.device()).forward({result, out, rows});
  return from_rows(out, dim, x.dtype());
}

}  // namespace

Tensor softmax(const TensorArg& x, int dim) {
  const OpScope scope("softmax", x);
  const Tensor out = normalise(x, dim, SoftmaxResult::probabilities);
  return record("softmax", out, {x}, {out}, [dim](const RuleContext& c) {
    const Tensor& y = c.saved[0];
    if (is_grad_enabled()) return Gradients{y * (c.grad - sum(c.grad * y, dim, {.keepdim = true}))};
    const Tensor rows = as_rows(y, dim), x_grad = empty_like(rows);
    if (y.numel() > 0) kernels<SoftmaxKernels>(y.device()).backward(x_grad, rows, as_rows(c.grad, dim));
    return Gradients{from_rows(x_grad, dim, y.dtype())};
  });
}

Tensor log_softmax(const TensorArg& x, int dim) {
  const OpScope scope("log_softmax", x);
  const Tensor out = normalise(x, dim, SoftmaxResult::logarithms);
  return record("log_softmax", out, {x}, {out}, [dim](const RuleContext& c) {
    const Tensor grad = widened(c.grad);
    return Gradients{to(grad - exp(widened(c.saved[0])) * sum(grad, dim, {.keepdim = true}), c.grad.dtype())};
  });
}

}  // namespace lacuna
