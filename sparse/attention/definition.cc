// Attention as sddmm, softmax and spmm.

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/attention/fused.h"
#include "lacuna/sparse/conversions.h"
#include "lacuna/sparse/elementwise.h"
#include "lacuna/sparse/products.h"
#include "lacuna/sparse/products/places.h"
#include "lacuna/sparse/softmax.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

Tensor per_query_head(const Tensor& x, const Tensor& q) {
  if (q.dim() == 2 || q.size(-3) == x.size(-3)) return x;
  Shape repeated = x.shape();
  repeated.insert(-3, q.size(-3) / x.size(-3));
  return flatten(expand(unsqueeze(x, -3), repeated), -4, -3);
}

}  // namespace

CsrTensor attention_weights_of(const std::vector<Tensor>& inputs, const Pattern& given, double scale) {
  using enum FusedAttention::Input;
  const Tensor &q = inputs[kQuery], &k = inputs[kKey];
  const Shape shape = given.shape();
  const Pattern pattern = shape.size() == 2 ? given : expand(given, concatenated(leading(q.shape(), 1), shape[-1]));
  Tensor scores = sddmm(widened(q), per_query_head(widened(k), q), pattern).values() * scale;
  for (const Tensor& bias : {inputs[kBias], inputs[kKeyBias]}) {
    if (bias.defined()) scores = scores + values_at(widened(bias), pattern);
  }
  if (inputs[kEntryBias].defined()) {
    Tensor bias = widened(inputs[kEntryBias]);
    if (pattern.shape() != shape) {
      const Tensor own_rows =
          reshape(arange(leading(shape, 1).numel(), {DType::i64, given.device()}), concatenated(leading(shape, 1), 1));
      bias = index_select(bias, -1, to(given.find(values_at(own_rows, pattern), pattern.columns()), bias.device()));
    }
    scores = scores + bias;
  }
  return softmax(CsrTensor(pattern, scores));
}

Tensor FusedAttention::definition(const std::vector<Tensor>& inputs) const {
  const Tensor& q = inputs[kQuery];
  CsrTensor weights = attention_weights_of(inputs, pattern, scale);
  if (dropout.drops_any()) {
    // The mask goes by row and column, which only a dense tensor has.
    const Tensor factors = apply_dropout(ones(weights.shape(), weights.options()), dropout);
    weights = weights * to_csr(factors, weights.pattern());
  }
  return to(spmm(weights, per_query_head(widened(inputs[kValue]), q)), q.dtype());
}

}  // namespace lacuna::detail
