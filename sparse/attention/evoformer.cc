#include "lacuna/sparse/evoformer.h"

#include "lacuna/sparse/attention/node.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

bool is_boolean(const Tensor& mask) { return mask.defined() && mask.dtype() == DType::boolean; }

void check_arguments(const Tensor& q, const Tensor& k, const Tensor& v, const EvoformerBiases& biases) {
  require_float(q, "q");
  require_alike(q, "q", k, "k");
  require_alike(q, "q", v, "v");
  require(q.dim() == 5 && k.dim() == 5 && k.shape() == Shape(q.size(0), q.size(1), k.size(2), q.size(3), q.size(4)) &&
              leading(v.shape(), 1) == leading(k.shape(), 1),
          "q, k and v must be [B, N, L, H, D], but they are ", q.shape(), ", ", k.shape(), " and ", v.shape());
  const Shape by_key(q.size(0), q.size(1), 1, 1, k.size(2));
  if (is_boolean(biases.mask)) {
    require_same_device(q, "q", biases.mask, "mask");
    check_table_shape(biases.mask, "mask", by_key);
  } else {
    check_bias(q, biases.mask, "mask", by_key);
  }
  check_bias(q, biases.pair, "pair", {q.size(0), 1, q.size(3), q.size(2), k.size(2)});
}

}  // namespace

Tensor evoformer_attention(const TensorArg& q, const Tensor& k, const Tensor& v, const EvoformerBiases& biases) {
  const OpScope scope("evoformer_attention", q);
  check_arguments(q, k, v, biases);
  AttentionInputs inputs(q, k, v, {.bias = biases.pair});
  (is_boolean(biases.mask) ? inputs.mask : inputs.key_bias) = biases.mask;
  const AttentionCall call{
      full_pattern(q.size(2), k.size(2)), AttentionKernel::automatic, {inputs, default_scale(q), 0, 0}, {}};
  return record_attention(call, inputs, {.name = "evoformer_attention", .heads_last = true}).out;
}

}  // namespace lacuna
