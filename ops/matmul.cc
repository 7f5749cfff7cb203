#include "lacuna/ops/matmul.h"

#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/matmul_kernels.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

/// x [batch, rows, columns] as BLAS can read it. It is replaced by a copy if its strides or its dtype do not suit.
Matrices for_blas(Tensor& x, DType dtype) {
  if (x.dtype() != dtype) x = cloned(x, {dtype, x.device()});
  for (const int along : {2, 1}) {
    const int across = 3 - along;
    const int64_t pitch = x.size(across) == 1 ? x.size(along) : x.strides()[across];
    if ((x.strides()[along] == 1 || x.size(along) == 1) && pitch >= x.size(along) && pitch <= INT32_MAX) {
      return {x.data_ptr(), along == 1, pitch, x.strides()[0]};
    }
  }
  x = cloned(x);
  return {x.data_ptr(), false, x.size(2), x.strides()[0]};
}

/// a [..., M, K] times b [..., K, N], plus a bias that broadcasts to the result, if there is one.
Tensor product_of(const Tensor& a, const Tensor& b, const Tensor& bias = {}) {
  const Shape batch = broadcast_shapes(leading(a.shape(), 2), leading(b.shape(), 2));
  const int64_t k = a.size(-1), n = b.size(-1);
  const Tensor out = empty(concatenated(batch, {a.size(-2), n}), {kernel_dtype(a), a.device()});
  if (bias.defined()) copy(out, bias);
  if (!bias.defined() && k == 0) fill(out, 0);
  if (out.numel() == 0 || k == 0) return packed(out, a.dtype());

  // Against a single matrix, the whole batch is one tall matrix.
  const bool folds = leading(b.shape(), 2).numel() == 1;
  const int64_t count = folds ? 1 : batch.numel(), m = out.numel() / n / count;
  require(m <= INT32_MAX && n <= INT32_MAX && k <= INT32_MAX, "BLAS takes sizes of up to ", INT32_MAX, ", not ",
          Shape(m, n, k));
  Tensor left = reshaped(broadcast(a, concatenated(batch, {a.size(-2), k})), {count, m, k});
  Tensor right = reshaped(folds ? b : broadcast(b, concatenated(batch, {k, n})), {count, k, n});
  kernels<MatmulKernels>(a.device())
      .multiply({out.data_ptr(), for_blas(left, out.dtype()), for_blas(right, out.dtype()), count, m, n, k, out.dtype(),
                 bias.defined()});
  return packed(out, a.dtype());
}

Tensor as_rows(const Tensor& x) { return x.dim() == 2 ? x : reshape(x, {leading(x.shape(), 1).numel(), x.size(-1)}); }
Tensor turned(const Tensor& x) { return transpose(x, -2, -1); }

}  // namespace

Tensor matmul(const TensorArg& a, const Tensor& b) {
  const OpScope scope("matmul", a);
  require_float(a, "a");
  require_alike(a, "a", b, "b");
  require(a.dim() > 0 && b.dim() > 0 && a.size(-1) == b.size(b.dim() == 1 ? 0 : -2), "shapes ", a.shape(), " and ",
          b.shape(), " cannot be multiplied");
  // The clones keep the results from being views, which could not be changed in place.
  if (b.dim() == 1) return clone(squeeze(matmul(a, unsqueeze(b, -1)), -1));
  if (a.dim() == 1) return clone(squeeze(matmul(unsqueeze(a, 0), b), -2));

  return record("matmul", product_of(a, b), {a, b}, {only_if(b.requires_grad(), a), only_if(a.requires_grad(), b)},
                [a_shape = a.shape(), b_shape = b.shape()](const RuleContext& c) {
                  Gradients gradients(2);
                  if (c.needs(0)) gradients[0] = sum_to(matmul(c.grad, turned(c.saved[1])), a_shape);
                  if (!c.needs(1)) return gradients;
                  gradients[1] = b_shape.size() == 2 ? matmul(turned(as_rows(c.saved[0])), as_rows(c.grad))
                                                     : sum_to(matmul(turned(c.saved[0]), c.grad), b_shape);
                  return gradients;
                });
}

Tensor linear(const TensorArg& x, const Tensor& weight, const Tensor& bias) {
  const OpScope scope("linear", x);
  require_float(x, "x");
  require_alike(x, "x", weight, "weight");
  require(weight.dim() == 2 && x.dim() > 0 && x.size(-1) == weight.size(1), "x has shape ", x.shape(),
          ", which does not suit a weight [out, in] of shape ", weight.shape());
  require_parameter_for(x, bias, "bias", {weight.size(0)});

  const Tensor rows =
      product_of(x.dim() == 1 ? reshaped(x, {1, x.size(0)}) : Tensor(x), transposed(weight, 0, 1), bias);
  const Tensor out = x.dim() == 1 ? owning(reshaped(rows, {weight.size(0)})) : rows;
  return record("linear", out, {x, weight, bias},
                {only_if(weight.requires_grad(), x), only_if(x.requires_grad(), weight)},
                [bias_dtype = bias.defined() ? bias.dtype() : x.dtype()](const RuleContext& c) {
                  const Tensor grad_rows = as_rows(c.grad);
                  return Gradients{c.needs(0) ? matmul(c.grad, c.saved[1]) : Tensor(),
                                   c.needs(1) ? matmul(turned(grad_rows), as_rows(c.saved[0])) : Tensor(),
                                   c.needs(2) ? sum_rows(grad_rows, bias_dtype) : Tensor()};
                });
}

}  // namespace lacuna
