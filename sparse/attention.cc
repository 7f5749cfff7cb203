#include "lacuna/sparse/attention.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "lacuna/engine/detail/fused.h"
#include "lacuna/engine/modes.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/conversions.h"
#include "lacuna/sparse/detail/dispatch.h"
#include "lacuna/sparse/detail/fused_attention.h"
#include "lacuna/sparse/detail/places.h"
#include "lacuna/sparse/elementwise.h"
#include "lacuna/sparse/patterns.h"
#include "lacuna/sparse/products.h"
#include "lacuna/sparse/softmax.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

void check_inputs(const Tensor& q, const Tensor& k, const Tensor& v) {
  require_float(q, "q");
  require_alike(q, "q", k, "k");
  require_alike(q, "q", v, "v");
  const bool fits = q.dim() >= 2 && k.dim() == q.dim() && v.dim() == q.dim() && k.size(-1) == q.size(-1) &&
                    leading(k.shape(), 3) == leading(q.shape(), 3) && leading(v.shape(), 1) == leading(k.shape(), 1);
  require(fits, "q, k and v must be [..., H, M, D], [..., Hk, N, D] and [..., Hk, N, Dv], but they are ", q.shape(),
          ", ", k.shape(), " and ", v.shape());
  if (q.dim() == 2 || q.size(-3) == k.size(-3)) return;
  require(k.size(-3) > 0 && q.size(-3) % k.size(-3) == 0, "the ", q.size(-3), " heads of q are not a multiple of the ",
          k.size(-3), " of k and v");
}

void check_bias(const Tensor& q, const Tensor& bias, const char* name, const Shape& shape) {
  if (!bias.defined()) return;
  require_parameter_for(q, bias, name, bias.shape());
  require_broadcasts_to(bias.shape(), name, shape);
}

void check_arguments(const Tensor& q, const Tensor& k, const Tensor& v, const Pattern& pattern,
                     const AttentionOptions& options) {
  check_inputs(q, k, v);
  const Shape batch = leading(q.shape(), 2), scores = concatenated(batch, {q.size(-2), k.size(-2)}),
              own = pattern.shape();
  require(own[-2] == scores[-2] && own[-1] == scores[-1], "the pattern has shape ", own, ", but q and k call for ",
          Shape(scores[-2], scores[-1]), "; crop it with slice()");
  require(own.size() == 2 || own.size() == scores.size(), "the pattern has shape ", own, ", but the scores have ",
          scores, "; give it none of their leading dimensions, or all of them with unsqueeze()");
  require_broadcasts_to(own, "the pattern", scores);
  check_bias(q, options.bias, "bias", scores);
  check_bias(q, options.entry_bias, "entry_bias", concatenated(own.size() == 2 ? batch : Shape(), pattern.nnz()));
  if (options.entry_bias.defined()) {
    require(options.entry_bias.dim() > 0 && options.entry_bias.size(-1) == pattern.nnz(), "entry_bias has shape ",
            options.entry_bias.shape(), ", but the pattern has ", pattern.nnz(), " entries");
  }
  require(std::isfinite(options.scale.value_or(1)), "scale must be finite, not ", options.scale.value_or(1));
  require_probability(options.dropout, "dropout");
}

Tensor per_query_head(const Tensor& x, const Tensor& q) {
  if (q.dim() == 2 || q.size(-3) == x.size(-3)) return x;
  Shape repeated = x.shape();
  repeated.insert(-3, q.size(-3) / x.size(-3));
  return flatten(expand(unsqueeze(x, -3), repeated), -4, -3);
}

double scale_for(const Tensor& q, const AttentionOptions& options) {
  return options.scale.value_or(1 / std::sqrt(std::max(1.0, static_cast<double>(q.size(-1)))));
}

/// The weights in the compute dtype, on the pattern expanded to the batch if it has leading dimensions.
CsrTensor weights_of(const Tensor& q, const Tensor& k, const Pattern& given, const AttentionOptions& options) {
  const Shape shape = given.shape();
  const Pattern pattern = shape.size() == 2 ? given : expand(given, concatenated(leading(q.shape(), 1), shape[-1]));
  Tensor scores = sddmm(widened(q), per_query_head(widened(k), q), pattern).values() * scale_for(q, options);
  if (options.bias.defined()) scores = scores + values_at(widened(options.bias), pattern);
  if (options.entry_bias.defined()) {
    Tensor bias = widened(options.entry_bias);
    if (pattern.shape() != shape) {
      const Tensor own_rows =
          reshape(arange(leading(shape, 1).numel(), {DType::i64, given.device()}), concatenated(leading(shape, 1), 1));
      bias = index_select(bias, -1, to(given.find(values_at(own_rows, pattern), pattern.columns()), bias.device()));
    }
    scores = scores + bias;
  }
  return softmax(CsrTensor(pattern, scores));
}

/// What the node computes, in simple ops. Second derivatives go this way.
Tensor attention_definition(const FusedAttention& call, const std::vector<Tensor>& inputs) {
  const Tensor& q = inputs[FusedAttention::kQuery];
  CsrTensor weights = weights_of(q, inputs[FusedAttention::kKey], call.pattern,
                                 {call.scale, inputs[FusedAttention::kBias], inputs[FusedAttention::kEntryBias]});
  if (call.dropout.drops_any()) {
    // The mask goes by row and column, which only a dense tensor has.
    const Tensor factors = apply_dropout(ones(weights.shape(), weights.options()), call.dropout);
    weights = weights * to_csr(factors, weights.pattern());
  }
  return to(spmm(weights, per_query_head(widened(inputs[FusedAttention::kValue]), q)), q.dtype());
}

/// The last few are kept, and their plans with them.
Pattern full_pattern(int64_t rows, int64_t columns) {
  constexpr std::size_t kKept = 4;
  thread_local std::deque<Pattern> recent;
  const auto found = std::ranges::find(recent, Shape(rows, columns), &Pattern::shape);
  if (found != recent.end()) return *found;
  recent.push_front(patterns::full(rows, columns));
  if (recent.size() > kKept) recent.pop_back();
  return recent.front();
}

}  // namespace

Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const Pattern& pattern,
                 const AttentionOptions& options) {
  const OpScope scope("attention", q);
  const AttentionKernel kernel = attention_kernel(q, k, v, pattern, options);
  const FusedAttention call{pattern, kernel, scale_for(q, options),
                            DropoutMask::draw(options.dropout, default_generator())};
  const std::vector<Tensor> inputs{q, k, v, options.bias, options.entry_bias};
  const auto [out, statistics] = call.forward(inputs);

  return record("attention", out, inputs, {q, k, v, options.bias, options.entry_bias, out, statistics},
                [call](const RuleContext& c) {
                  if (!is_grad_enabled()) return call.backward(c);
                  return differentiate_definition(c, FusedAttention::kInputCount,
                                                  [&](const auto& in) { return attention_definition(call, in); });
                });
}

Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const BlockPattern& pattern,
                 const AttentionOptions& options) {
  return attention(q, k, v, pattern.pattern(), options);
}

Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  const OpScope scope("attention", q);
  check_inputs(q, k, v);
  return attention(q, k, v, full_pattern(q.size(-2), k.size(-2)), options);
}

CsrTensor attention_weights(const TensorArg& q, const Tensor& k, const Pattern& pattern,
                            const AttentionOptions& options) {
  const OpScope scope("attention_weights", q);
  check_arguments(q, k, k, pattern, options);
  return to(weights_of(q, k, pattern, options), q.dtype());
}

AttentionKernel attention_kernel(const TensorArg& q, const Tensor& k, const Tensor& v, const Pattern& pattern,
                                 const AttentionOptions& options) {
  const OpScope scope("attention_kernel", q);
  check_arguments(q, k, v, pattern, options);
  return choose_attention_kernel(q, v, pattern, options);
}

}  // namespace lacuna
