// The score rule: all that happens between a query's product with a key and the softmax, and its slope. Every kernel on
// both devices compiles it, and so does the definition in simple ops. The first half of this file lists the terms, and
// the second is the formula.

#ifndef LACUNA_SPARSE_ATTENTION_SCORE_H
#define LACUNA_SPARSE_ATTENTION_SCORE_H

#include <array>
#include <cstdint>

#include "lacuna/sparse/attention/score/tables.h"

namespace lacuna::detail {

/// As Tensors on the host, and as plain arrays in a kernel. Those that are in a list are laid out for the kernels, and
/// get their gradients, with no further code.
template <class ByPair, class ByHead>
struct ScoreTables {
  ByPair bias, entry_bias;
  ByPair key_bias;  ///< A second bias, which all the queries of a head share.
  ByPair mask;      ///< Not a term: kernels leave out the pairs that it hides.
  ByHead alibi_slopes, relative_bias, sinks;

  static constexpr std::array kByPair{&ScoreTables::bias, &ScoreTables::entry_bias, &ScoreTables::key_bias,
                                      &ScoreTables::mask};
  static constexpr std::array kByHead{&ScoreTables::alibi_slopes, &ScoreTables::relative_bias, &ScoreTables::sinks};

  LACUNA_HOST_DEVICE bool has_biases() const { return bias.defined() || entry_bias.defined() || key_bias.defined(); }
};

/// In both precisions, since a GPU is slow to convert.
struct Number {
  LACUNA_HOST_DEVICE Number(double value = 0) : wide(value), narrow(static_cast<float>(value)) {}

  template <class Real>
  LACUNA_HOST_DEVICE Real as() const {
    if constexpr (sizeof(Real) == 4)
      return narrow;
    else
      return wide;
  }

  double wide;
  float narrow;
};

/// What a rule computes beyond scaling and adding the biases. Some kernels have code for each term alone.
enum class Terms { none, cap, alibi, relative, any };

struct ScoreNumbers {
  ScoreNumbers() = default;
  template <class ByPair, class ByHead>
  ScoreNumbers(const ScoreTables<ByPair, ByHead>& tables, double product_scale, double softcap, int64_t offset,
               bool has_own_function = false)
      : has_function(has_own_function),
        is_capped(softcap != 0),
        terms(with_term(with_term(is_capped ? Terms::cap : Terms::none, Terms::alibi, tables.alibi_slopes.defined()),
                        Terms::relative, tables.relative_bias.defined())),
        computes_terms(terms != Terms::none),
        is_plain(!computes_terms && !has_function && !tables.has_biases() && product_scale >= 0x1p-30 &&
                 product_scale <= 0x1p30),
        scale(product_scale),
        unit(is_plain ? product_scale : 1),
        factor(is_capped ? softcap : product_scale / unit.wide),
        scale_over_cap(is_capped ? product_scale / softcap : 0),
        query_offset(offset) {}

  static Terms with_term(Terms others, Terms term, bool is_given) {
    return !is_given ? others : others == Terms::none ? term : Terms::any;
  }

  bool has_function = false;  ///< A user's, for the product or for the score.
  bool is_capped = false;
  Terms terms = Terms::none;
  bool computes_terms = false;
  bool is_plain = false;  ///< Whether the formula leaves a product as it is.
  Number scale;
  /// The formula gives a score in these units. A plain rule's scale thus joins a product that the exponential needs.
  Number unit;
  Number factor, scale_over_cap;
  int64_t query_offset = 0;
};

struct BoundProgram;

struct ScoreRule : ScoreNumbers, ScoreTables<PairTable, HeadTable> {
  /// From a query's position to a key's.
  LACUNA_HOST_DEVICE int64_t distance(int64_t query, int64_t key) const { return key - query - query_offset; }
  LACUNA_HOST_DEVICE bool hides(int64_t mask_start, int64_t query, int64_t key) const {
    return static_cast<const std::uint8_t*>(mask.data)[mask_start + mask.place(query, key)] == 0;
  }

  /// Null if absent. One comes before the formula below and one after it. They are in the host's memory.
  const BoundProgram *product_function = nullptr, *score_function = nullptr;
};

/// The gradients that so many pairs add to that a thread sums its own share first.
template <class Real>
struct TermSums {
  LACUNA_HOST_DEVICE void add_by_distance(const HeadTable& table, const Head& head, int64_t distance, Real x) {
    if (distance <= -table.radius())
      far_before += x;
    else if (distance >= table.radius())
      far_after += x;
    else
      table.add_to_gradient(head, distance + table.radius(), x);
  }

  /// `gather` gives one of the threads that work together their total, and the others 0.
  template <class Gather>
  LACUNA_HOST_DEVICE void hand_in(const ScoreRule& rule, const Head& head, const Gather& gather) {
    if (rule.alibi_slopes.grad != nullptr) rule.alibi_slopes.add_to_gradient(head, 0, -gather(penalty));
    if (rule.relative_bias.grad != nullptr) {
      rule.relative_bias.add_to_gradient(head, 0, gather(far_before));
      rule.relative_bias.add_to_gradient(head, rule.relative_bias.length - 1, gather(far_after));
    }
    *this = {};
  }

  Real penalty = 0, far_before = 0, far_after = 0;
};

}  // namespace lacuna::detail

#endif

// A back end defines LACUNA_SCORE_FUNCTION as its functions' qualifiers, and includes this file again inside its own
// namespace. V is its unit of work: a number, a vector, a square of a tile or a Tensor. It has +, - and *, and
//   mul_add(a, b, c) = a b + c    mul_sub(a, b, c) = c - a b    magnitude(a) = |a|
// A score must have the same bits in every pass, or one near -1e9 would not cancel with its row's saved top. So use
// those two, rather than leave it to the compiler whether a product fuses with a sum.
//
// `pairs` describes the pairs that a V holds:
//   all(number), biases(), distances(), of_head(table), by_distance(table), tanh(x)
//   total(x), the sum of its elements;  add_by_distance(table, x, sums), for a gradient
// Pairs::kTerms says which terms the kernel was chosen for. With none, it needs only the first two.
#ifdef LACUNA_SCORE_FUNCTION

template <class V>
struct Score {
  V value;   ///< In units of rule.unit.
  V capped;  ///< The tanh, if there is one.
};

template <class Pairs>
LACUNA_SCORE_FUNCTION bool applies(Terms term, bool is_in_rule) {
  return Pairs::kTerms == Terms::any ? is_in_rule : Pairs::kTerms == term;
}

template <class Rule, class V, class Pairs>
LACUNA_SCORE_FUNCTION Score<V> score_of(const Rule& rule, V product, const Pairs& pairs) {
  if constexpr (Pairs::kTerms != Terms::none) {
    if (applies<Pairs>(Terms::cap, rule.is_capped)) product = pairs.tanh(product * pairs.all(rule.scale_over_cap));
  }
  V score = mul_add(product, pairs.all(rule.factor), pairs.biases());
  if constexpr (Pairs::kTerms != Terms::none) {
    if (applies<Pairs>(Terms::alibi, rule.alibi_slopes.defined()))
      score = mul_sub(pairs.of_head(rule.alibi_slopes), magnitude(pairs.distances()), score);
    if (applies<Pairs>(Terms::relative, rule.relative_bias.defined()))
      score = score + pairs.by_distance(rule.relative_bias);
  }
  return {score, product};
}

/// The gradient of a score, and so of each bias. The weight's gradient has had dropout, and delta = out_grad . out.
template <class V>
LACUNA_SCORE_FUNCTION V score_gradient(V weight, V weight_grad, V delta) {
  return weight * (weight_grad - delta);
}

/// The gradient of the product, short of the scale, by which kernels multiply their sums.
template <class V, class Pairs>
LACUNA_SCORE_FUNCTION V product_gradient(const ScoreRule& rule, V score_grad, V capped, const Pairs& pairs) {
  if constexpr (Pairs::kTerms != Terms::none) {
    if (applies<Pairs>(Terms::cap, rule.is_capped)) return score_grad * mul_sub(capped, capped, pairs.all(1));
  }
  return score_grad;
}

/// Those of the terms that are computed. One pass calls it, once for each pair.
template <class V, class Pairs, class Real>
LACUNA_SCORE_FUNCTION void add_to_term_gradients(const ScoreRule& rule, V score_grad, const Pairs& pairs,
                                                 TermSums<Real>& sums) {
  if constexpr (Pairs::kTerms != Terms::none) {
    if (applies<Pairs>(Terms::alibi, true) && rule.alibi_slopes.grad != nullptr)
      sums.penalty += pairs.total(score_grad * magnitude(pairs.distances()));
    if (applies<Pairs>(Terms::relative, true) && rule.relative_bias.grad != nullptr)
      pairs.add_by_distance(rule.relative_bias, score_grad, sums);
  }
}

#undef LACUNA_SCORE_FUNCTION
#endif
