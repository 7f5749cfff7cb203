#include "lacuna/sparse/attention/node.h"

#include <algorithm>

#include "lacuna/engine/modes.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/definition.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/attention/route/table.h"
#include "lacuna/sparse/attention/run/run.h"
#include "lacuna/sparse/products/pattern_annotation.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

/// The rule of one node, which has saved its inputs, and then the output and the statistics.
struct Rule {
  /// Swaps rows and heads if the caller has them the other way round. That is a view: the kernels take any strides.
  Tensor turned(const Tensor& x) const { return options.heads_last && x.defined() ? transpose(x, -3, -2) : x; }

  AttentionInputs turned(AttentionInputs inputs) const {
    for (Tensor* x : {&inputs.q, &inputs.k, &inputs.v}) *x = turned(*x);
    return inputs;
  }

  AttentionInputs inputs_in(std::span<const Tensor> list) const { return turned(AttentionInputs(list.first(count))); }

  std::vector<Tensor> operator()(const RuleContext& c) const {
    if (is_grad_enabled()) return by_definition(c);
    std::vector<Tensor> wanted(count);
    for (int i = 0; i < count; ++i) wanted[i] = c.needs(i) ? c.saved[i] : Tensor();
    Attended attended{c.saved[count], c.saved[count + 1], route};
    // Deterministic mode may have begun since the forward pass.
    if (const Device device = c.grad.device(); route.one_pass && device.is_cuda()) {
      const bool is_trusted = TileAttentionKernels::cuda.is_compiler_tried || is_one_pass_proven(device);
      attended.route.one_pass = is_trusted && !is_deterministic();
    }
    if (route.lists_keys() && c.grad.device().is_cuda() && is_deterministic()) attended.route = {};
    const AttentionResult upstream{turned(c.grad), options.with_lse ? c.grads[1] : Tensor()};
    return turned(attention_gradients(call, inputs_in(c.saved), attended, upstream, inputs_in(wanted))).listed();
  }

  /// Two outputs are differentiated as one.
  std::vector<Tensor> by_definition(RuleContext c) const {
    const auto joined = [&](const Tensor& out, const Tensor& lse) {
      return options.with_lse ? cat({widened(out), unsqueeze(lse, -1)}, -1) : out;
    };
    if (options.with_lse) c.grad = joined(c.grad, c.grads[1]);
    return differentiate_definition(c, count, [&](const std::vector<Tensor>& inputs) {
      const auto [out, lse] = attention_definition(call, inputs_in(inputs), options.with_lse);
      return joined(turned(out), lse);
    });
  }

  AttentionCall call;
  NodeOptions options;
  int count;  ///< Of the inputs.
  Route route = {};
};

}  // namespace

AttentionResult record_attention(const AttentionCall& call, const AttentionInputs& inputs, const NodeOptions& options) {
  std::vector<Tensor> saved = inputs.listed();
  Rule rule{call, options, static_cast<int>(saved.size())};
  rule.call.is_forward_only =
      !is_grad_enabled() || std::ranges::none_of(saved, [](const Tensor& x) { return x.requires_grad(); });
  const AttentionInputs heads_first = rule.turned(inputs);
  const Attended attended = attend(rule.call, heads_first);
  rule.route = attended.route;
  AttentionResult result{options.heads_last ? owning(transposed(attended.out, -3, -2)) : attended.out, {}};

  saved.insert(saved.end(), {attended.out, attended.statistics});
  if (options.with_lse) {
    const auto empty_rows = allow_anomalies();
    const std::vector<Tensor> both =
        record(options.name, std::vector{result.out, log_sums(call, inputs, attended)}, inputs.listed(), saved, rule);
    result = {both[0], both[1]};
  } else {
    result.out = record(options.name, result.out, inputs.listed(), saved, rule);
  }
  if (call.selection() != nullptr) return result;
  annotated(result.out, family_of(rule.route), call.pattern(),
            [rule](const std::vector<Tensor>& kept) { return attention_weights_of(rule.call, rule.inputs_in(kept)); });
  return result;
}

}  // namespace lacuna::detail
