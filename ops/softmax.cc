#include "lacuna/ops/softmax.h"

#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/ops/in_place.h"

namespace lacuna {

using namespace detail;

namespace {

/// The result for x or, given the gradient of that result in x, the gradient of the input.
Tensor by_kernels(const Tensor& x, const Tensor& grad, int dim, SoftmaxResult result) {
  if (x.numel() == 0) return empty_like(x);
  const SoftmaxKernels& family = kernels<SoftmaxKernels>(x.device());
  // A GPU takes columns as they lie if they are short, and enough lie side by side to fill its loads.
  constexpr int64_t kLongest = 64, kLeastBytes = 32;
  const int64_t inner = product(x.shape(), dim + 1, x.dim());
  if (x.device().is_cuda() && result == SoftmaxResult::probabilities && x.size(dim) <= kLongest &&
      inner * element_size(x.dtype()) >= kLeastBytes) {
    Tensor out = empty_like(x);
    family.columns(out, packed(x), packed(grad), x.size(dim), inner);
    return out;
  }
  const auto as_rows = [&](const Tensor& of) { return packed(transposed(of, dim, -1), kernel_dtype(of)); };
  const Tensor rows = as_rows(x), out = empty_like(rows);
  family.rows(result, out, rows, grad.defined() ? as_rows(grad) : grad);
  return owning(packed(transposed(out, dim, -1), x.dtype()));
}

/// On the CPU, long rows of columns are sooner taken as they lie than turned into rows and back.
bool keeps_columns(const Tensor& x, int dim) {
  return x.device().is_cpu() && x.numel() > 0 && product(x.shape(), dim + 1, x.dim()) >= 16 && x.is_contiguous();
}

Tensor by_definition(const Tensor& x, int dim, SoftmaxResult result) {
  const auto on_the_way = allow_anomalies();
  const Tensor top = widened(amax(x, dim, {.keepdim = true})), shift = where(eq(top, -kInfinity<double>), 0, top);
  const Tensor scores = widened(x) - shift, terms = exp(scores), total = sum(terms, dim, {.keepdim = true});
  const Tensor divisor = where(eq(total, 0), 1, total);
  return to(result == SoftmaxResult::probabilities ? terms /= divisor : scores -= log(divisor), x.dtype());
}

Tensor gradient(const Tensor& y, const Tensor& of_y, int dim, SoftmaxResult result) {
  if (!is_grad_enabled() && !keeps_columns(y, dim)) return by_kernels(y, of_y, dim, result);
  return fuse_over(y, [&] {
    const Tensor p = widened(y), grad = widened(of_y);
    return to(result == SoftmaxResult::probabilities ? p * (grad - sum(grad * p, dim, {.keepdim = true}))
                                                     : grad - exp(p) * sum(grad, dim, {.keepdim = true}),
              y.dtype());
  });
}

Tensor softmax_op(std::string_view name, const TensorArg& x, int dim, SoftmaxResult result) {
  const OpScope scope(name, x);
  require_float(x, "x");
  dim = wrap_dim(dim, x.shape());
  const Tensor out = keeps_columns(x, dim) ? by_definition(alias(x), dim, result) : by_kernels(x, {}, dim, result);
  return record(name, out, {x}, {out},
                [dim, result](const RuleContext& c) { return Gradients{gradient(c.saved[0], c.grad, dim, result)}; });
}

}  // namespace

Tensor softmax(const TensorArg& x, int dim) { return softmax_op("softmax", x, dim, SoftmaxResult::probabilities); }
Tensor log_softmax(const TensorArg& x, int dim) { return softmax_op("log_softmax", x, dim, SoftmaxResult::logarithms); }

}  // namespace lacuna
