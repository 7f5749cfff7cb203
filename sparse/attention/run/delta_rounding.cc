#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/sparse/attention/route/control.h"
#include "lacuna/sparse/attention/run/function_tables.h"
#include "lacuna/sparse/attention/run/run.h"
#include "lacuna/sparse/plan/geometry.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

bool needs_exact_deltas(const AttentionCall& call, const AttentionInputs& inputs, const AttentionInputs& wanted) {
  const Tensor& bias = wanted.bias;
  const bool is_by_key =
      bias.defined() && bias.dim() > 0 && bias.size(-1) > 1 && (bias.dim() < 2 || bias.size(-2) == 1);
  return element_size(inputs.q.dtype()) == 2 &&
         (is_by_key || wanted.alibi_slopes.defined() || score_learns_by_row(call));
}

void sum_deltas_if_possible(AttentionProblem& p, const AttentionCall& call, Device device) {
  Route& route = p.route;
  if (device.is_cpu() || route.tile == 0 || route.gathered || route.reordered || (route.mixed && !route.computed_terms))
    return;
  if (route.windows && part_count(call.pattern().impl()) > 1) return;  // No kernel sees all of a query's keys.
  route.plain_tiles = route.computed_terms = route.shared_bias = route.staged_biases = route.one_pass = 0;
  route.splits = 1, p.sums_deltas = !route.mixed;
}

Tensor with_rounding_of_deltas(const Tensor& lse_grad, const AttentionCall& call, const AttentionInputs& inputs,
                               const Tensor& out, const Tensor& out_grad) {
  std::vector<Tensor> listed = inputs.listed();
  for (Tensor& x : listed) x = x.defined() && is_floating_point(x.dtype()) ? widened(x) : x;
  const AttentionInputs wide(listed);
  AttentionCall again = call;
  again.is_forward_only = true;
  again.kernel = AttentionKernel::automatic;
  const Override unforced(RouteControl::current(), nullptr);
  const Tensor errors = sum((widened(out) - attend(again, wide).out) * widened(out_grad), -1);
  return packed(lse_grad.defined() ? lse_grad + errors : errors);
}

}  // namespace lacuna::detail
