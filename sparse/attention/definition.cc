#include "lacuna/sparse/attention/node.h"

#include "lacuna/engine/modes.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/activations.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/counting.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/softmax.h"
#include "lacuna/ops/views.h"
#include "lacuna/ops/where.h"
#include "lacuna/sparse/attention/function/traced.h"
#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/sparse/pattern/csr.h"
#include "lacuna/sparse/products.h"
#include "lacuna/sparse/products/places.h"
#include "lacuna/sparse/softmax.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

Tensor mul_add(const Tensor& a, const Tensor& b, const Tensor& c) { return a * b + c; }
Tensor mul_sub(const Tensor& a, const Tensor& b, const Tensor& c) { return c - a * b; }
Tensor magnitude(const Tensor& x) { return abs(x); }

#define LACUNA_SCORE_FUNCTION
#include "lacuna/sparse/attention/score/score.h"

struct TensorRule : ScoreNumbers, AttentionInputs {};

/// The scores, and the weights, as a value for each entry.
class Definition {
 public:
  static constexpr Terms kTerms = Terms::any;

  Definition(const AttentionCall& call, const AttentionInputs& inputs)
      : call_(call),
        rule_{call.numbers, inputs},
        given_(call.pattern_for(inputs.q, inputs.k)),
        rows_(leading(inputs.q.shape(), 1)),
        pattern_(given_.shape().size() == 2 ? given_ : expand(given_, concatenated(rows_, given_.shape()[-1]))),
        options_(compute_dtype(inputs.q.dtype()), inputs.q.device()),
        visible_(pattern_) {
    if (!rule_.mask.defined()) return;
    // The products must not meet what the mask hides, so they get a pattern without it.
    const Pattern all = expand(given_, concatenated(rows_, given_.shape()[-1]));
    visible_entries_ = flatten(nonzero(values_at(rule_.mask, all)));
    const auto kept = [&](const Tensor& list) { return index_select(to(list, options_.device), 0, visible_entries_); };
    visible_ = Pattern::from_coo(kept(all.rows()), kept(all.columns()), all.shape());
  }

  Tensor weighted_values(const Tensor& weights) const {
    const Tensor own = visible_entries_.defined() ? index_select(flatten(weights), 0, visible_entries_) : weights;
    return spmm(CsrTensor(visible_, own), widened(rule_.v));
  }

  /// The weights, and if asked the log-sum-exp.
  std::pair<CsrTensor, Tensor> evaluate(bool with_lse) const {
    const auto hidden_pairs = allow_anomalies(rule_.mask.defined() || with_lse || rule_.sinks.defined());
    Tensor scores = score_of(rule_, products(), *this).value * rule_.unit.wide;
    if (call_.score != nullptr) {
      const Tensor given = unsqueeze(visible_list(scores), -1);
      scores = from_visible_list(call_.score->on_pairs(visible_pairs(), {given}, rule_.captured));
    }
    if (rule_.mask.defined()) scores = where(at_entries(rule_.mask), scores, -kInfinity<double>);
    const CsrTensor weights = softmax(CsrTensor(pattern_, scores));
    if (!with_lse && !rule_.sinks.defined()) return {weights, {}};

    const Tensor lse = log_sums(scores, weights.values());
    if (!rule_.sinks.defined()) return {weights, lse};
    const Tensor sinks = expand(reshape(widened(rule_.sinks), leading(by_head(), 1)), rows_),
                 both = stack({lse, sinks}, -1);
    const Tensor share = slice(softmax(both), -1, 0, 1);
    return {CsrTensor(pattern_, weights.values() * at_entries(share)), logsumexp(both, -1)};
  }

  // What the score rule asks of its pairs.

  Tensor all(Number number) const { return full({}, number.wide, options_); }
  static Tensor tanh(const Tensor& x) { return lacuna::tanh(x); }
  Tensor distances() const { return to(whole_distances(), options_.dtype); }
  Tensor of_head(const Tensor& table) const { return at_entries(reshape(widened(table), by_head())); }

  Tensor by_distance(const Tensor& table) const {
    const int64_t length = table.size(1), radius = length / 2;
    const Tensor middles = reshape(arange(radius, radius + table.numel(), length, whole()), by_head());
    const auto reach = static_cast<double>(radius);
    const Tensor places = at_entries(middles) + clamp(whole_distances(), -reach, reach);
    return reshape(index_select(flatten(widened(table)), 0, flatten(places)), places.shape());
  }

  Tensor biases() const {
    Tensor total = all(0);
    for (const Tensor& bias : {rule_.bias, rule_.key_bias}) {
      if (bias.defined()) total = total + at_entries(widened(bias));
    }
    if (!rule_.entry_bias.defined()) return total;
    const Tensor bias = widened(rule_.entry_bias);
    const Shape own = leading(given_.shape(), 1);
    if (pattern_.shape() == given_.shape()) return total + bias;
    const Tensor own_rows = reshape(arange(own.numel(), {DType::i64, given_.device()}), concatenated(own, 1));
    return total + index_select(bias, -1, to(given_.find(at_entries(own_rows), pattern_.columns()), bias.device()));
  }

 private:
  Tensor at_entries(const Tensor& dense) const { return values_at(dense, pattern_); }

  Shape shape_of_scores() const {
    return concatenated(leading(rows_, static_cast<int>(pattern_.shape().size()) - 1), pattern_.nnz());
  }

  /// Of values at the entries, one list of those that the mask does not hide; and back again, with zeros for the rest.
  Tensor visible_list(const Tensor& values) const {
    const Tensor all = flatten(expand(values, shape_of_scores()));
    return visible_entries_.defined() ? index_select(all, 0, visible_entries_) : all;
  }
  Tensor from_visible_list(const Tensor& list) const {
    const Shape shape = shape_of_scores();
    return reshape(visible_entries_.defined() ? spread(list, visible_entries_, shape.numel()) : list, shape);
  }

  AttentionPair visible_pairs() const {
    const Tensor rows = visible_list(at_entries(reshape(arange(rows_.numel(), whole()), concatenated(rows_, 1))));
    const int64_t height = std::max<int64_t>(rows_[-1], 1), heads = std::max<int64_t>(heads_of(rule_.q), 1);
    const Tensor matrices = floor_divide(rows, height);
    return {floor_divide(matrices, heads), matrices % heads, rows % height,
            visible_list(at_entries(arange(pattern_.shape()[-1], whole())))};
  }

  Tensor products() const {
    if (call_.product == nullptr)
      return from_visible_list(sddmm(widened(rule_.q), widened(rule_.k), visible_).values());
    const AttentionPair at = visible_pairs();
    const auto rows_of = [&](const Tensor& x, const Tensor& row) {
      const Tensor all = reshape(widened(x), {leading(x.shape(), 3).numel(), heads_of(x), x.size(-2), x.size(-1)});
      const int64_t group = std::max<int64_t>(heads_of(rule_.q), 1) / std::max<int64_t>(heads_of(x), 1);
      return take(all, {at.batch, floor_divide(at.head, group), row});
    };
    return from_visible_list(
        call_.product->on_pairs(at, {rows_of(rule_.q, at.query), rows_of(rule_.k, at.key)}, rule_.captured));
  }

  TensorOptions whole() const { return {DType::i64, options_.device}; }
  Shape by_head() const { return rows_.size() > 1 ? Shape(rows_[-2], 1, 1) : Shape(1, 1); }

  Tensor whole_distances() const {
    const Tensor positions = arange(rule_.query_offset, rule_.query_offset + rows_[-1], 1, whole());
    return at_entries(arange(pattern_.shape()[-1], whole())) - at_entries(unsqueeze(positions, -1));
  }

  /// For any entry of a row, lse = score - log(weight). Their mean by constant weights is exact, and so is every
  /// derivative of it.
  Tensor log_sums(const Tensor& scores, const Tensor& weights) const {
    const auto by_row = [&](const Tensor& values) {
      return reshape(spread(values, entry_rows(pattern_.impl(), options_.device), pattern_.impl().row_count()), rows_);
    };
    const Tensor negligible = weights < 1e-12, shares = where(negligible, 0, detach(weights));
    const Tensor sums = by_row(shares * (where(negligible, 0, scores) - log(where(negligible, 1, weights))));
    const Tensor totals = by_row(shares), is_empty = eq(totals, 0);
    return where(is_empty, -kInfinity<double>, sums / where(is_empty, 1, totals));
  }

  const AttentionCall& call_;
  TensorRule rule_;
  Pattern given_;
  Shape rows_;  // [..., H, M]
  Pattern pattern_;
  TensorOptions options_;
  Pattern visible_;
  Tensor visible_entries_;  // Their numbers, counted through all the heads. Undefined without a mask.
};

Tensor dropout_factors(const CsrTensor& weights, const DropoutMask& mask) {
  Tensor factors = empty(weights.values().shape(), weights.options());
  if (factors.numel() == 0) return factors;
  const Pattern pattern = weights.pattern();
  const Entries entries = entries_of(pattern.impl(), factors.device());
  kernels<EntryDropoutKernels>(factors.device())
      .find_factors(reshaped(factors, {factors.numel() / entries.nnz, entries.nnz}), entries, mask);
  return factors;
}

}  // namespace

AttentionResult attention_definition(const AttentionCall& call, const AttentionInputs& inputs, bool with_lse) {
  const Definition definition(call, inputs);
  const auto [weights, lse] = definition.evaluate(with_lse);
  const Tensor kept =
      call.dropout.drops_any() ? weights.values() * dropout_factors(weights, call.dropout) : weights.values();
  return {to(definition.weighted_values(kept), inputs.q.dtype()), lse};
}

CsrTensor attention_weights_of(const AttentionCall& call, const AttentionInputs& inputs) {
  return Definition(call, inputs).evaluate(false).first;
}

}  // namespace lacuna::detail
