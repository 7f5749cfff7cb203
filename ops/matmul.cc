#include "lacuna/ops/matmul.h"

#include "lacuna/engine/detail/running_rule.h"
#include "lacuna/ops/detail/products.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/tensor/detail/branches.h"
#include "lacuna/tensor/detail/early_casts.h"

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
Gradients linear_gradients(const RuleContext& c, DType weight_dtype, DType bias_dtype, bool has_residual) {
  const Tensor grad_rows = as_rows(c.grad);
  Gradients gradients(3);
  const auto for_parameters = [&] {
    if (c.needs(1)) gradients[1] = product_in(weight_dtype, turned(grad_rows), as_rows(c.saved[0]));
    if (c.needs(2)) gradients[2] = sum_rows(grad_rows, bias_dtype);
  };
  beside(for_parameters, [&] {
    if (!c.needs(0)) return;
    const Tensor weight = c.saved[2].defined() && !is_grad_enabled() ? c.saved[2] : to(c.saved[1], c.grad.dtype());
    const Tensor so_far = c.grad.device().is_cuda() && c.grad.dim() > 1 ? take_gradient_so_far(c, 0) : Tensor();
    gradients[0] =
        so_far.defined() ? product_of(c.grad, weight, c.grad.dtype(), {.addend = so_far}) : matmul(c.grad, weight);
  });
  if (has_residual) gradients.push_back(c.grad);
  return gradients;
}

Tensor linear_op(const TensorArg& x, const Tensor& weight, const Tensor& bias, const Tensor& residual) {
  const char* name = residual.defined() ? "linear_plus" : "linear";
  const OpScope scope(name, x);
  require_linear(x, weight, bias);

  const Tensor rounded = weight.dtype() == x.dtype() ? weight : cast_weights({weight}, x.dtype());
  const Tensor rows = product_of(x.dim() == 1 ? reshaped(x, {1, x.size(0)}) : Tensor(x), transposed(rounded, 0, 1),
                                 x.dtype(), {bias, residual});
  const Tensor out = x.dim() == 1 ? owning(reshaped(rows, {weight.size(0)})) : rows;
  const bool keeps_rounded = x.requires_grad() && weight.dtype() != x.dtype();
  const std::initializer_list<Tensor> plain{x, weight, bias}, with_residual{x, weight, bias, residual};
  return record(
      name, out, residual.defined() ? with_residual : plain,
      {only_if(weight.requires_grad(), x), only_if(x.requires_grad(), weight), only_if(keeps_rounded, rounded)},
      [of_weight = weight.dtype(), of_bias = bias.defined() ? bias.dtype() : x.dtype(),
       adds = residual.defined()](const RuleContext& c) { return linear_gradients(c, of_weight, of_bias, adds); });
}

}  // namespace

Tensor matmul(const TensorArg& a, const Tensor& b) {
  const OpScope scope("matmul", a);
  require_float(a, "a");
  if (is_float32_beside(a, b)) return matmul(to(a, b.dtype()), b);
  if (!is_float32_beside(b, a)) require_alike(a, "a", b, "b");
  require(a.dim() > 0 && b.dim() > 0 && a.size(-1) == b.size(b.dim() == 1 ? 0 : -2), "shapes ", a.shape(), " and ",
          b.shape(), " cannot be multiplied");
  if (b.dtype() != a.dtype()) return b.dim() == 2 ? linear(a, turned(b)) : matmul(a, to(b, a.dtype()));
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

Tensor linear(const TensorArg& x, const Tensor& weight, const Tensor& bias) { return linear_op(x, weight, bias, {}); }

bool detail::can_add_in_product(const Tensor& residual, const Tensor& x, int64_t width) {
  return residual.defined() && x.device().is_cuda() && residual.device() == x.device() &&
         residual.dtype() == x.dtype() && residual.is_contiguous() &&
         residual.shape() == concatenated(leading(x.shape(), 1), {width});
}

Tensor detail::linear_plus(const Tensor& residual, const TensorArg& x, const Tensor& weight, const Tensor& bias) {
  if (!residual.defined() || can_add_in_product(residual, x, weight.size(0)))
    return linear_op(x, weight, bias, residual);
  return residual + linear(x, weight, bias);
}

}  // namespace lacuna
