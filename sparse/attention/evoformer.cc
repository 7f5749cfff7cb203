#include "lacuna/sparse/evoformer.h"

#include "lacuna/engine/detail/fused.h"
#include "lacuna/engine/modes.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/attention/fused.h"
#include "lacuna/sparse/products/pattern_annotation.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

/// Swaps L and H in q, k and v, or in their gradients. These are views: the kernels take any strides.
std::vector<Tensor> heads_first(std::vector<Tensor> tensors) {
  for (const int i : {FusedAttention::kQuery, FusedAttention::kKey, FusedAttention::kValue}) {
    if (tensors[i].defined()) tensors[i] = transpose(tensors[i], 2, 3);
  }
  return tensors;
}

void check_arguments(const Tensor& q, const Tensor& k, const Tensor& v, const EvoformerBiases& biases) {
  require_float(q, "q");
  require_alike(q, "q", k, "k");
  require_alike(q, "q", v, "v");
  require(q.dim() == 5 && k.dim() == 5 && k.shape() == Shape(q.size(0), q.size(1), k.size(2), q.size(3), q.size(4)) &&
              leading(v.shape(), 1) == leading(k.shape(), 1),
          "q, k and v must be [B, N, L, H, D], but they are ", q.shape(), ", ", k.shape(), " and ", v.shape());
  check_bias(q, biases.mask, "mask", {q.size(0), q.size(1), 1, 1, k.size(2)});
  check_bias(q, biases.pair, "pair", {q.size(0), 1, q.size(3), q.size(2), k.size(2)});
}

}  // namespace

Tensor evoformer_attention(const TensorArg& q, const Tensor& k, const Tensor& v, const EvoformerBiases& biases) {
  const OpScope scope("evoformer_attention", q);
  check_arguments(q, k, v, biases);
  const std::vector<Tensor> inputs{q, k, v, biases.pair, {}, biases.mask}, turned = heads_first(inputs);
  const Pattern pattern = full_pattern(q.size(2), k.size(2));
  const FusedAttention call{pattern, attention_kernel(turned[0], turned[1], turned[2], pattern), default_scale(q), {}};
  const auto [out, statistics, top_unit] = call.forward(turned);

  std::vector<Tensor> saved = inputs;
  saved.insert(saved.end(), {out, statistics});
  const Tensor result =
      record("evoformer_attention", owning(transposed(out, 2, 3)), inputs, saved, [call](const RuleContext& c) {
        if (is_grad_enabled()) {
          return differentiate_definition(c, FusedAttention::kInputCount, [&](const auto& in) {
            return transpose(call.definition(heads_first(in)), 2, 3);
          });
        }
        RuleContext context = c;
        context.saved = heads_first(c.saved);
        context.grad = transpose(c.grad, 2, 3);
        return heads_first(call.backward(context));
      });
  return annotated(result, call.kernel, pattern, [call](const auto& kept) {
    return attention_weights_of(heads_first(kept), call.pattern, call.scale);
  });
}

}  // namespace lacuna
