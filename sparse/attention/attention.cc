#include "lacuna/sparse/attention.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "lacuna/engine/detail/fused.h"
#include "lacuna/engine/modes.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/sparse/attention/fused.h"
#include "lacuna/sparse/attention/route.h"
#include "lacuna/sparse/elementwise.h"
#include "lacuna/sparse/patterns.h"
#include "lacuna/sparse/products/pattern_annotation.h"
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

}  // namespace

void detail::check_bias(const Tensor& q, const Tensor& bias, const char* name, const Shape& shape) {
  if (!bias.defined()) return;
  require_parameter_for(q, bias, name, bias.shape());
  require_broadcasts_to(bias.shape(), name, shape);
}

Pattern detail::full_pattern(int64_t rows, int64_t columns) {
  constexpr std::size_t kKept = 4;
  thread_local std::deque<Pattern> recent;
  const auto found = std::ranges::find(recent, Shape(rows, columns), &Pattern::shape);
  if (found != recent.end()) return *found;
  recent.push_front(patterns::full(rows, columns));
  if (recent.size() > kKept) recent.pop_back();
  return recent.front();
}

double detail::default_scale(const Tensor& q) { return 1 / std::sqrt(std::max(1.0, static_cast<double>(q.size(-1)))); }

Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const Pattern& pattern,
                 const AttentionOptions& options) {
  const OpScope scope("attention", q);
  const AttentionKernel kernel = attention_kernel(q, k, v, pattern, options);
  const FusedAttention call{pattern, kernel, options.scale.value_or(default_scale(q)),
                            DropoutMask::draw(options.dropout, default_generator(), q.device())};
  const std::vector<Tensor> inputs{q, k, v, options.bias, options.entry_bias, {}};
  const auto [out, statistics, top_unit] = call.forward(inputs);

  const Tensor result =
      record("attention", out, inputs, {q, k, v, options.bias, options.entry_bias, {}, out, statistics},
             [call](const RuleContext& c) {
               if (!is_grad_enabled()) return call.backward(c);
               return differentiate_definition(c, FusedAttention::kInputCount,
                                               [&](const auto& in) { return call.definition(in); });
             });
  return annotated(result, kernel, pattern,
                   [call](const auto& saved) { return attention_weights_of(saved, call.pattern, call.scale); });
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
  return to(attention_weights_of({q, k, {}, options.bias, options.entry_bias, {}}, pattern,
                                 options.scale.value_or(default_scale(q))),
            q.dtype());
}

AttentionKernel attention_kernel(const TensorArg& q, const Tensor& k, const Tensor& v, const Pattern& pattern,
                                 const AttentionOptions& options) {
  const OpScope scope("attention_kernel", q);
  check_arguments(q, k, v, pattern, options);
  return choose_attention_kernel(q, v, pattern, options);
}

}  // namespace lacuna
