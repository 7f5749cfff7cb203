#include "lacuna/ops/norm.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "lacuna/engine/detail/running_rule.h"
#include "lacuna/ops/detail/definition.h"
#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/tensor/detail/branches.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna {

using namespace detail;

namespace {

/// x has been multiplied by a unit for each row, in which `root_eps` is given too.
Tensor normalised(Tensor x, const Tensor& root_eps, const NormOptions& options, bool centred) {
  if (centred) x = x - mean(x, -1, {.keepdim = true});
  x = x * rsqrt(mean(x * x, -1, {.keepdim = true}) + root_eps * root_eps);
  if (options.weight.defined()) x = x * widened(options.weight);
  return options.bias.defined() ? x + widened(options.bias) : x;
}

/// The result does not depend on the kernel's unit and rounded mean, so they serve as constants.
Tensor norm_definition(const Tensor& input, const NormOptions& options, const Tensor& statistics, bool centred) {
  const Tensor by_row = reshaped(statistics, concatenated(leading(input.shape(), 1), 4)),
               unit = narrowed(by_row, -1, 0, 1);
  const Tensor x = widened(input) * unit - narrowed(by_row, -1, 1, 1);
  return to(normalised(x, unit * std::sqrt(options.eps), options, centred), input.dtype());
}

/// The form that fuse() joins with its neighbours. It measures a row from its first element and in units of its
/// largest, so that, as in the kernels, no square overflows and a constant row gives zeros.
Tensor traced_norm(const Tensor& input, const NormOptions& options, bool centred) {
  Tensor x = widened(input);
  double root_eps = std::sqrt(options.eps);
  if (centred) x = x * 0.5 - narrowed(x, -1, 0, 1) * 0.5, root_eps /= 2;
  const Tensor largest = amax(abs(alias(x)), -1, {.keepdim = true});
  const double least = x.dtype() == DType::f64 ? DBL_MIN : FLT_MIN;
  const Tensor unit = 1 / clamp(largest, std::max(root_eps, least), kInfinity<double>);
  return to(normalised(x * unit, unit * root_eps, options, centred), input.dtype());
}

/// The dtype in which the kernels read the weight and the bias.
DType parameter_dtype(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const auto is_wide = [&](const Tensor& parameter) { return parameter.defined() && parameter.dtype() != x.dtype(); };
  return is_wide(weight) || is_wide(bias) ? compute_dtype(x.dtype()) : kernel_dtype(x);
}

Tensor weight_or_ones(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const TensorOptions options(parameter_dtype(x, weight, bias), x.device());
  return weight.defined() ? packed(weight, options) : ones({x.size(-1)}, options);
}

Gradients norm_gradients(const RuleContext& c, bool centred) {
  const Tensor &x = c.saved[0], &weight = c.saved[1], &bias = c.saved[2];
  if (x.numel() == 0)
    return {c.grad, c.needs(1) ? zeros_like(weight) : Tensor(), c.needs(2) ? zeros_like(bias) : Tensor()};
  const Tensor rows = packed(x), x_grad = empty_like(rows);
  const Tensor so_far = take_gradient_so_far(c, 0);
  const Buffer parts = kernels<NormKernels>(x.device())
                           .backward({rows, weight_or_ones(x, weight, bias), c.saved[3], centred}, x_grad,
                                     packed(c.grad, rows.dtype()), so_far);
  Gradients gradients{x_grad, {}, {}};
  beside([&] {
    for (const int input : {1, 2}) {
      const Tensor own = reshaped(narrowed(parts.tensor(), 0, input - 1, 1), {parts.size(1), parts.size(2)});
      if (c.needs(input)) gradients[input] = sum_rows(own, c.saved[input].dtype());
    }
  });
  return gradients;
}

Tensor norm(std::string_view name, const TensorArg& x, const NormOptions& options, bool centred) {
  const OpScope scope(name, x);
  require_float(x, "x");
  require(x.dim() > 0, "x must have a dimension to normalise");
  require_parameter_for(x, options.weight, "weight", {x.size(-1)});
  require_parameter_for(x, options.bias, "bias", {x.size(-1)});
  require(options.eps >= 0, "eps must not be negative, but is ", options.eps);
  if (tracer_for(x.numel()) != nullptr && x.size(-1) > 1) return traced_norm(x, options, centred);
  mark_numbers({options.eps});

  const Tensor statistics = empty({leading(x.shape(), 1).numel(), 4}, {compute_dtype(x.dtype()), x.device()});
  const Tensor rows = packed(x);
  const Tensor out = empty_like(rows);
  if (x.numel() > 0)
    kernels<NormKernels>(x.device())
        .forward({rows, weight_or_ones(x, options.weight, options.bias), statistics, centred}, out,
                 packed(options.bias, parameter_dtype(x, options.weight, options.bias)), options.eps);

  return record(name, out, {x, options.weight, options.bias}, {x, options.weight, options.bias, statistics},
                [eps = options.eps, centred](const RuleContext& c) {
                  if (!is_grad_enabled()) return norm_gradients(c, centred);
                  return differentiate_definition(c, 3, [&](const auto& in) {
                    return norm_definition(in[0], {in[1], in[2], eps}, c.saved[3], centred);
                  });
                });
}

}  // namespace

Tensor layer_norm(const TensorArg& x, const NormOptions& options) { return norm("layer_norm", x, options, true); }
Tensor rms_norm(const TensorArg& x, const NormOptions& options) { return norm("rms_norm", x, options, false); }

}  // namespace lacuna
