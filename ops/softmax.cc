#include "lacuna/ops/softmax.h"

#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/fusing.h"
#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/in_place.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/select.h"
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

/// On the CPU, long rows of columns are sooner taken as they lie than turned into rows and back.
bool keeps_columns(const Tensor& x, int dim) {
  return x.device().is_cpu() && x.numel() > 0 && product(x.shape(), wrap_dim(dim, x.shape()) + 1, x.dim()) >= 16 &&
         x.is_contiguous();
}

Tensor by_definition(const Tensor& x, int dim, SoftmaxResult result) {
  const auto on_the_way = allow_anomalies();
  const Tensor top = widened(amax(x, dim, {.keepdim = true})), shift = where(eq(top, -kInfinity<double>), 0, top);
  const Tensor scores = widened(x) - shift, terms = exp(scores), total = sum(terms, dim, {.keepdim = true});
  const Tensor divisor = where(eq(total, 0), 1, total);
  return to(result == SoftmaxResult::probabilities ? terms /= divisor : scores -= log(divisor), x.dtype());
}

Tensor normalise(const Tensor& x, int dim, SoftmaxResult result) {
  require_float(x, "x");
  if (keeps_columns(x, dim)) return by_definition(alias(x), dim, result);
  if (Tensor out = result == SoftmaxResult::probabilities ? by_columns(x, {}, dim) : Tensor(); out.defined())
    return out;
  const Tensor rows = as_rows(x, wrap_dim(dim, x.shape())), out = empty_like(rows);
  if (out.numel() > 0) kernels<SoftmaxKernels>(x.device()).forward({result, out, rows});
  return from_rows(out, dim, x.dtype());
}

Tensor gradient(const Tensor& y, const Tensor& of_y, int dim, SoftmaxResult result) {
  if (is_grad_enabled() || keeps_columns(y, dim)) {
    return fuse_over(y, [&] {
      const Tensor p = widened(y), grad = widened(of_y);
      return to(result == SoftmaxResult::probabilities ? p * (grad - sum(grad * p, dim, {.keepdim = true}))
                                                       : grad - exp(p) * sum(grad, dim, {.keepdim = true}),
                y.dtype());
    });
  }
  if (Tensor found = result == SoftmaxResult::probabilities ? by_columns(y, of_y, dim) : Tensor(); found.defined())
    return found;
  const Tensor rows = as_rows(y, dim), of_x = empty_like(rows);
  if (y.numel() > 0) kernels<SoftmaxKernels>(y.device()).backward({result, of_x, rows}, as_rows(of_y, dim));
  return from_rows(of_x, dim, y.dtype());
}

Tensor softmax_op(std::string_view name, const TensorArg& x, int dim, SoftmaxResult result) {
  const OpScope scope(name, x);
  const Tensor out = normalise(x, dim, result);
  return record(name, out, {x}, {out},
                [dim, result](const RuleContext& c) { return Gradients{gradient(c.saved[0], c.grad, dim, result)}; });
}

}  // namespace

Tensor softmax(const TensorArg& x, int dim) { return softmax_op("softmax", x, dim, SoftmaxResult::probabilities); }
Tensor log_softmax(const TensorArg& x, int dim) { return softmax_op("log_softmax", x, dim, SoftmaxResult::logarithms); }

}  // namespace lacuna
