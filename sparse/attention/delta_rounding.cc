#include "lacuna/sparse/attention/delta_rounding.h"

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/sparse/attention/choose_kernel.h"
#include "lacuna/sparse/attention/fused.h"
#include "lacuna/sparse/attention/route_control.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

bool needs_exact_deltas(const AttentionInputs& inputs, const AttentionInputs& wanted) {
  const Tensor& bias = wanted.bias;
  const bool is_by_key =
      bias.defined() && bias.dim() > 0 && bias.size(-1) > 1 && (bias.dim() < 2 || bias.size(-2) == 1);
  return element_size(inputs.q.dtype()) == 2 && (is_by_key || wanted.alibi_slopes.defined());
}

Route summing_deltas(Route route, Device device) {
  if (device.is_cpu() || route.tile == 0 || route.is_gathered) return route;
  if (route.is_mixed && route.variant != Variant::computed) return route;
  route.variant = route.key_variant = Variant::general;
  route.one_pass = false, route.splits = 1, route.sums_deltas = !route.is_mixed;
  return route;
}

Tensor with_rounding_of_deltas(const Tensor& lse_grad, const AttentionCall& call, const AttentionInputs& inputs,
                               const Tensor& out, const Tensor& out_grad) {
  std::vector<Tensor> listed = inputs.listed();
  for (Tensor& x : listed) x = x.defined() && is_floating_point(x.dtype()) ? widened(x) : x;
  const AttentionInputs wide(listed);
  AttentionCall again = call;
  again.is_forward_only = true;
  again.kernel = call.selection() != nullptr
                     ? choose_kernel(wide, *call.selection(), AttentionKernel::automatic).value_or(call.kernel)
                     : choose_kernel(wide, call.pattern(), AttentionKernel::automatic);
  const Override unforced(RouteControl::current(), nullptr);
  const Tensor errors = sum((widened(out) - attend(again, wide).out) * widened(out_grad), -1);
  return packed(lse_grad.defined() ? lse_grad + errors : errors);
}

}  // namespace lacuna::detail
