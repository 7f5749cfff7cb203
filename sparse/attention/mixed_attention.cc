// Each part finds a softmax of its own. The whole is their mean, weighted by each part's share of the row's sum.
// Backward then needs nothing new: given the whole output and sums that cover the whole row, the parts' gradients add
// up.

#include "lacuna/sparse/attention/mixed_attention.h"

#include <array>

#include "lacuna/engine/detail/anomaly.h"
#include "lacuna/ops/activations.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/formulas.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/in_place.h"
#include "lacuna/ops/select.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/attention/route.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

std::array<FusedAttention, 2> parts_of(const FusedAttention& call, Device device) {
  const PatternParts& parts = pattern_parts(call.pattern, device);
  return {{{parts.tiled, parts.kernel, call.scale, call.dropout},
           {parts.scattered, AttentionKernel::rows, call.scale, call.dropout}}};
}

}  // namespace

FusedAttention::Forward mixed_forward(const FusedAttention& call, const std::vector<Tensor>& inputs) {
  const auto [tiled, scattered] = parts_of(call, inputs[0].device());
  FusedAttention::Forward a = tiled.forward(inputs), b = scattered.forward(inputs);
  if (!a.statistics.defined() || !b.statistics.defined()) return a.statistics.defined() ? a : b;

  const auto empty_rows = allow_anomalies();
  const Tensor statistics = stack({a.statistics, b.statistics}), tops = select(statistics, -1, 0),
               inverses = select(statistics, -1, 1);
  const Tensor a_inverse = select(inverses, 0, 0), b_inverse = select(inverses, 0, 1);
  // The maxima are subtracted first, since either may be as large as a mask's -1e9.
  const Tensor lead = (select(tops, 0, 1) - select(tops, 0, 0) * a.top_unit) + log(a_inverse / b_inverse);
  const Tensor b_lead = where(eq(b_inverse, 0), -kInfinity<double>, where(eq(a_inverse, 0), kInfinity<double>, lead));
  const Tensor b_share = sigmoid(b_lead);
  a_inverse *= sigmoid(-b_lead);
  b_inverse *= b_share;
  const Tensor by_row = reshaped(b_share, concatenated(leading(a.out.shape(), 1), 1));
  kernels<FormulaKernels>(a.out.device())
      .evaluate(Formula::mix, MapLayout(a.out, {a.out, b.out, by_row}), a.out.dtype());
  return {a.out, statistics};
}

std::vector<Tensor> mixed_backward(const FusedAttention& call, const RuleContext& context) {
  constexpr int kStatistics = FusedAttention::kInputCount + 1;
  const std::array<FusedAttention, 2> parts = parts_of(call, context.grad.device());
  if (parts[0].pattern.nnz() == 0 || parts[1].pattern.nnz() == 0 || !context.saved[kStatistics].defined()) {
    return parts[parts[0].pattern.nnz() == 0 ? 1 : 0].backward(context);
  }
  const auto gradients_of = [&](int part) {
    RuleContext own = context;
    own.saved[kStatistics] = select(context.saved[kStatistics], 0, part);
    return parts[part].backward(own);
  };
  std::vector<Tensor> totals = gradients_of(0);
  const std::vector<Tensor> others = gradients_of(1);
  for (std::size_t i = 0; i < totals.size(); ++i) {
    if (totals[i].defined()) add_into(totals[i], totals[i], others[i]);
  }
  return totals;
}

}  // namespace lacuna::detail
