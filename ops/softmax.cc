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

/// Undefined unless the columns are short, and enough lie side by side to fill a GPU's loads.
Tensor by_columns(const Tensor& x, const Tensor& grad, int dim) {
  constexpr std::int64_t kLongest = 64, kLeastBytes = 32;
  const std::int64_t inner = product(x.shape(), wrap_dim(dim, x.shape()) + 1, x.dim());
  if (x.device().is_cpu() || x.numel() == 0 || x.size(dim) > kLongest || inner * element_size(x.dtype()) < kLeastBytes)
    return {};
  gpu::select(x.device().index());
  Tensor out = empty_like(x);
  ColumnSoftmaxKernels::cuda.run(out, packed(x), packed(grad), x.size(dim), inner);
  return out;
}

Tensor normalise(const Tensor& x, int dim, SoftmaxResult result) {
  require_float(x, "x");
  if (Tensor out = result == SoftmaxResult::probabilities ? by_columns(x, {}, dim) : Tensor(); out.defined())
    return out;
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
    if (is_grad_enabled()) {
      const Tensor p = widened(y), grad = widened(c.grad);
      return Gradients{to(p * (grad - sum(grad * p, dim, {.keepdim = true})), y.dtype())};
    }
    if (const Tensor found = by_columns(y, c.grad, dim); found.defined()) return Gradients{found};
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
