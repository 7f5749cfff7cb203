#include "lacuna/sparse/evoformer.h"

#include "lacuna/sparse/attention/choose_kernel.h"
#include "lacuna/sparse/attention/node.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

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
  AttentionInputs inputs(q, k, v, {.bias = biases.pair});
  inputs.key_bias = biases.mask;
  const Pattern pattern = full_pattern(q.size(2), k.size(2));
  const AttentionCall call{
      pattern, choose_kernel(inputs, pattern, AttentionKernel::automatic), {inputs, default_scale(q), 0, 0}, {}};
  return record_attention(call, inputs, {.name = "evoformer_attention", .heads_last = true}).out;
}

}  // namespace lacuna
