#include "lacuna/ops/matmul.h"

#include "lacuna/engine/modes.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/products.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

Tensor as_rows(const Tensor& x) { return x.dim() == 2 ? x : reshape(x, {leading(x.shape(), 1).numel(), x.size(-1)}); }
Tensor turned(const Tensor& x) { return transpose(x, -2, -1); }

/// a times b in `dtype`, which is theirs or their compute dtype. It is recorded if gradients are.
Tensor product_in(DType dtype, const Tensor& a, const Tensor& b) {
  return is_grad_enabled() ? matmul(to(a, dtype), to(b, dtype)) : product_of(a, b, dtype);
}

/// a times b, summed over the batch dimensions that `shape` broadcasts. The terms of that sum stay in float32.
Tensor summed_product(const Tensor& a, const Tensor& b, const Shape& shape) {
  const Shape batch = broadcast_shapes(leading(a.shape(), 2), leading(b.shape(), 2));
  const DType terms = batch.numel() == leading(shape, 2).numel() ? a.dtype() : compute_dtype(a.dtype());
  return to(sum_to(product_in(terms, a, b), shape), a.dtype());
}

/// It has saved x, the weight and, if that has another dtype, the weight rounded to x's.
Gradients linear_gradients(const RuleContext& c, DType weight_dtype, DType bias_dtype) {
  const Tensor grad_rows = as_rows(c.grad);
  Gradients gradients(3);
  if (c.needs(0))
    gradients[0] =
        matmul(c.grad, c.saved[2].defined() && !is_grad_enabled() ? c.saved[2] : to(c.saved[1], c.grad.dtype()));
  if (c.needs(1)) gradients[1] = product_in(weight_dtype, turned(grad_rows), as_rows(c.saved[0]));
  if (c.needs(2)) gradients[2] = sum_rows(grad_rows, bias_dtype);
  return gradients;
}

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

  return record("matmul", product_of(a, b, a.dtype()), {a, b},
                {only_if(b.requires_grad(), a), only_if(a.requires_grad(), b)},
                [a_shape = a.shape(), b_shape = b.shape()](const RuleContext& c) {
                  Gradients gradients(2);
                  if (c.needs(0)) gradients[0] = summed_product(c.grad, turned(c.saved[1]), a_shape);
                  if (!c.needs(1)) return gradients;
                  gradients[1] = b_shape.size() == 2 ? matmul(turned(as_rows(c.saved[0])), as_rows(c.grad))
                                                     : summed_product(turned(c.saved[0]), c.grad, b_shape);
                  return gradients;
                });
}

Tensor linear(const TensorArg& x, const Tensor& weight, const Tensor& bias) {
  const OpScope scope("linear", x);
  require_linear(x, weight, bias);

  const Tensor rounded = weight.dtype() == x.dtype() ? weight : cloned(weight, x.options());
  const Tensor rows =
      product_of(x.dim() == 1 ? reshaped(x, {1, x.size(0)}) : Tensor(x), transposed(rounded, 0, 1), x.dtype(), bias);
  const Tensor out = x.dim() == 1 ? owning(reshaped(rows, {weight.size(0)})) : rows;
  const bool keeps_rounded = x.requires_grad() && weight.dtype() != x.dtype();
  return record(
      "linear", out, {x, weight, bias},
      {only_if(weight.requires_grad(), x), only_if(x.requires_grad(), weight), only_if(keeps_rounded, rounded)},
      [weight_dtype = weight.dtype(), bias_dtype = bias.defined() ? bias.dtype() : x.dtype()](const RuleContext& c) {
        return linear_gradients(c, weight_dtype, bias_dtype);
      });
}

}  // namespace lacuna
