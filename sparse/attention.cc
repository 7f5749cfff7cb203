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
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/select.h"
#include "lacuna/ops/softmax.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/detail/dispatch.h"
#include "lacuna/sparse/detail/fused_attention.h"
#include "lacuna/sparse/patterns.h"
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

/// Values [..., nnz] at their places in a dense tensor of zeros.
Tensor scattered(const Tensor& values, const Pattern& pattern) {
  const Shape batch = leading(values.shape(), 1);
  const Tensor places =
      to(pattern.rows() * static_cast<double>(pattern.shape()[-1]) + pattern.columns(), values.device());
  const Tensor blank = zeros(concatenated(batch, pattern.shape().numel()), values.options());
  return reshape(index_add(blank, -1, places, values), concatenated(batch, pattern.shape()));
}

/// What the node computes, in dense ops. Second derivatives go this way.
Tensor attention_definition(const FusedAttention& call, const std::vector<Tensor>& inputs) {
  const Tensor &q = inputs[FusedAttention::kQuery], &bias = inputs[FusedAttention::kBias],
               &entry_bias = inputs[FusedAttention::kEntryBias];
  const auto per_query_head = [&](const Tensor& x) {
    if (q.dim() == 2 || q.size(-3) == x.size(-3)) return widened(x);
    Shape repeated = x.shape();
    repeated.insert(-3, q.size(-3) / x.size(-3));
    return flatten(expand(unsqueeze(widened(x), -3), repeated), -4, -3);
  };
  Tensor scores = matmul(widened(q), transpose(per_query_head(inputs[FusedAttention::kKey]), -2, -1)) * call.scale;
  if (bias.defined()) scores = scores + widened(bias);
  if (entry_bias.defined()) scores = scores + scattered(widened(entry_bias), call.pattern);
  const Tensor weights = softmax(where(to(to_dense(call.pattern), q.device()), scores, -kInfinity<double>));
  return to(matmul(apply_dropout(weights, call.dropout), per_query_head(inputs[FusedAttention::kValue])), q.dtype());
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
  const double scale = options.scale.value_or(1 / std::sqrt(std::max(1.0, static_cast<double>(q.size(-1)))));
  const FusedAttention call{pattern, kernel, scale, DropoutMask::draw(options.dropout, default_generator())};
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

AttentionKernel attention_kernel(const TensorArg& q, const Tensor& k, const Tensor& v, const Pattern& pattern,
                                 const AttentionOptions& options) {
  const OpScope scope("attention_kernel", q);
  check_arguments(q, k, v, pattern, options);
  return choose_attention_kernel(q, v, pattern, options);
}

}  // namespace lacuna
