#pragma once

#include <numbers>

#include "lacuna/sparse/attention/cuda/tiles/query_records.cuh"
#include "lacuna/sparse/attention/cuda/tiles/score_terms.cuh"
#include "lacuna/sparse/attention/cuda/tiles/staged_bias_reader.cuh"

namespace lacuna::detail::cuda {

/// The maths between one tile's products, in both directions.
/// Where registers are short, the computed variant is compiled for each term. With Terms::any, it looks at the rule.
template <class Engine, Variant kVariant, Terms kTerm = Terms::any>
class TileScores {
  using T = typename Engine::Element;
  static constexpr int kTile = Engine::kTile;
  using Scores = Fragment<kTile>;

 public:
  __device__ TileScores(const AttentionProblem& problem, const TileLaunch& launch, const Band<kTile>& band)
      : to_log2(std::numbers::log2e_v<float> * (kIsStaged ? 1 : problem.rule.unit.narrow)),
        p_(problem),
        launch_(launch),
        band_(band),
        fetched_(problem, launch, band),
        starts_(kIsGeneral ? BiasStarts(problem, band.head) : BiasStarts()) {
    if constexpr (kIsGeneral) shares_.find_own(problem, band);
  }

  __device__ void fetch_next() {
    if constexpr (kIsStaged) fetched_.fetch(next_left);
  }

  /// Starts the part of a score function's tables that a tile reads on its way to the first cache.
  __device__ void prefetch(int left) const {
    if (!has_function()) return;
    const int at = min(left + static_cast<int>(threadIdx.x % kWarp) * (kTile / 16) / 2, streamed_rows() - 1);
    linked_prefetch(kUsesScore, words_of(p_), linked_pair(band_.head, at, at, true, false), !kOwnsKeys);
  }

  __device__ void share_out_positions(int left) {
    if constexpr (kIsGeneral) shares_.find_streamed(p_, band_.head, left);
  }

  /// Turns the products into the scores. A plain rule leaves them as they are.
  template <bool kMayCap>
  __device__ void adjust(Scores& scores, int left, const TileMask<kTile>& mask) {
    const auto score = [&](int column, const auto& pairs) {
      square_in(scores, column) = score_of(p_.rule, square_in(scores, column), pairs).value;
    };
    if constexpr (kIsStaged) fetched_.score(p_.rule, scores);
    if constexpr (kIsGeneral) {
      for_squares<Terms::any>(left, mask, [&](int column, const auto& pairs) {
        Square& square = square_in(scores, column);
        square = finished(with_terms(square, pairs).value, pairs);
      });
    }
    if constexpr (kIsComputed) {
      if (computes(Terms::alibi))
        for_squares<Terms::alibi>(left, mask, score);
      else if (computes(Terms::relative))
        for_squares<Terms::relative>(left, mask, score);
      else if (kMayCap && computes(Terms::cap))
        for_squares<Terms::cap>(left, mask, score);
      else if (!p_.rule.is_plain)
        for_squares<Terms::none>(left, mask, score);
    }
    fetch_next();
    exclude_absent(scores, 0, mask);
  }

  /// Finds the weights (short of dropout's scale) and the products' gradient. The exponentials overlap the second
  /// product, unless there may be a cap: its slope would then wait in registers that are not there.
  template <class RecordOf, class KeyOf>
  __device__ void differentiate_tile(Scores& weights, Scores& slopes, int left, const TileMask<kTile>& mask,
                                     const RecordOf& record_of, const KeyOf& key_of) {
    const bool goes_by_squares = (kIsGeneral && !only_shifts()) || (kIsComputed && computes(Terms::cap));
    const bool have_tops = record_of.have_tops();
    Engine::template wait<1>(weights);
    if (!goes_by_squares) {
      adjust<false>(weights, left, mask);
      turn_into_weights(weights, record_of, have_tops, to_log2);
    }
    Engine::wait(slopes, weights);
    if (goes_by_squares) {
      return for_squares<kIsGeneral ? Terms::any : Terms::cap>(left, mask, [&](int column, const auto& pairs) {
        differentiate_square(
            square_in(weights, column), square_in(slopes, column), pairs,
            [&](int half, int offset) { return record_of(half, column + offset); },
            [&](int half, int offset) { return key_of(half, column + offset); });
      });
    }
    differentiate_softmax(weights, slopes, drops(), record_of, key_of);
    // As clear_hidden does, but here the weights are what registers are short for.
    if constexpr (kIsStaged && kOwnsKeys) exclude_absent(slopes, 0, mask, 0);
    // Learned slopes of ALiBi take the general variant.
    if (kIsComputed && kOwnsKeys && computes(Terms::relative) && p_.rule.relative_bias.grad != nullptr) {
      clear_hidden(slopes, weights, mask);
      for_squares<Terms::relative>(left, mask, [&](int column, const auto& pairs) {
        add_to_term_gradients(p_.rule, square_in(slopes, column), pairs, term_sums_);
      });
    }
  }

  __device__ void add_to_staged_gradients(Scores& score_grads, int left) {
    if constexpr (kIsStaged) {
      fetched_.add_to_gradient(score_grads, left);
      add_to_key_sums(score_grads);
    }
  }

  /// A query's sums were found with a delta that may since have turned out too large by `excess`.
  __device__ void hand_in_function_sums(int half, float excess = 0) {
    if (!has_function()) return;
    const int64_t own = min(band_.row(half), int64_t{own_rows() - 1});
    const LinkedPair at = linked_pair(band_.head, own, own, own == band_.row(half), false);
    function_sums_[half].finish(p_, at, kDuty, 3);
    if (sums_deltas()) unit_sums_[half].finish(p_, at, kDuty, 3, excess);
  }

  __device__ void hand_in_sums() {
    hand_in_function_sums(0), hand_in_function_sums(1);
    if (!may_use(kUsesTerms)) return;
    if constexpr (kIsGeneral || (kIsComputed && (kTerm == Terms::any || kTerm == Terms::relative))) {
      term_sums_.hand_in(p_.rule, band_.head, [](float x) {
        x = across_lanes(x, Plus());
        return threadIdx.x % kWarp == 0 ? x : 0;
      });
    }
    for (int half = 0; half < 2 && (kIsStaged || kIsGeneral) && p_.queries_share_a_gradient(); ++half) {
      const float total = across_lanes(row_sums_[half], Plus(), 4);
      if (threadIdx.x % 4 == 0 && band_.row(half) < p_.k.rows)
        add_to_key_biases(p_.rule, band_.head, band_.row(half), total);
    }
  }

  __device__ bool sums_deltas() const {
    return kIsGeneral && !kOwnsKeys && may_use(kUsesExactDeltas) && (kIsLinked || p_.sums_deltas);
  }
  /// The row's sum of weights times their gradients, from the delta that its scores' gradients were found with.
  __device__ float out_grad_dot_out(int half, float delta) const {
    return across_lanes(fmaf(delta, weight_sums_[half], row_sums_[half]), Plus(), 4);
  }

  __device__ bool drops() const { return kMayDrop && may_use(kUsesDropout) && p_.dropout.drops_any(); }
  __device__ float dropout_scale() const { return kMayDrop ? launch_.dropout_scale : 1; }

  const float to_log2;
  int next_left;  ///< The first column of the tile whose staged biases are fetched next.

 private:
  static constexpr bool kIsStaged = kVariant == Variant::staged, kIsComputed = kVariant == Variant::computed,
                        kIsGeneral = kVariant == Variant::general, kOwnsKeys = owns_keys(Engine::kPass);
  static constexpr Duty kDuty = kOwnsKeys ? kKeysDuty : kQueriesDuty;
  static constexpr bool kMayDrop =
      kIsGeneral || (kIsComputed && (kTerm == Terms::any || computes_with_dropout(kTerm, Engine::kWidth)));

  /// Calls body(the square's first column, its pairs).
  template <Terms kTerms, class Body>
  __device__ void for_squares(int left, const TileMask<kTile>& listed, const Body& body) const {
    const auto visit = [&](auto is_whole, auto checks) {
      const TileMask<kTile> mask =
          !is_whole && has_function() ? listed.within(band_, own_rows(), streamed_rows() - left) : listed;
#pragma unroll
      for (int column = 0; column < kTile; column += 16) {
        body(column,
             SquarePairs<T, kTile, kOwnsKeys, kTerms>{p_.rule, band_, starts_, mask, left, column, own_rows(),
                                                      streamed_rows(), is_whole, checks, shares_.of_square(column)});
      }
    };
    if constexpr (kIsLinked && kIsGeneral) {
      // Checking the indices costs more than the rest, so it is left to one head if that meets them all.
      if (Engine::kPass == TilePass::forward && may_use(kUsesChecks) &&
          (band_.head.flat == 0 || words_of(p_)[kEachHeadChecks] != 0))
        return visit(std::false_type(), std::true_type());
      if (listed.is_full && left + kTile <= streamed_rows() && band_.top + (band_.group() + 1) * kTile <= own_rows())
        return visit(std::true_type(), std::false_type());
    }
    visit(std::false_type(), std::false_type());
  }

  __device__ int own_rows() const { return static_cast<int>(kOwnsKeys ? p_.k.rows : p_.q.rows); }
  __device__ int streamed_rows() const { return static_cast<int>(kOwnsKeys ? p_.q.rows : p_.k.rows); }
  __device__ static bool has_function() { return kIsGeneral && may_use(kUsesScore); }

  /// Whether there is nothing but a function that adds to the scores, and this pass finds no gradient of its tables.
  __device__ bool only_shifts() const {
    return has_function() && !may_use(kUsesTerms) && !may_use(kUsesSlope) && !sums_deltas() &&
           !may_use(kOwnsKeys ? kUsesKeysDuty : kUsesQueriesDuty);
  }

  // Where there is nothing but a function, that also does the scaling.

  template <class Pairs>
  __device__ Score<Square> with_terms(Square products, const Pairs& pairs) const {
    return may_use(kUsesTerms) ? score_of(p_.rule, products, pairs) : Score<Square>{products, products};
  }
  __device__ float factor_for_function() const { return may_use(kUsesTerms) ? 1 : p_.rule.factor.narrow; }

  template <class Pairs>
  __device__ Square finished(Square given, const Pairs& pairs) const {
    if (!has_function()) return given;
    return square_of([&](int i) { return own_score(p_, pairs.linked(i), given[i], factor_for_function()); });
  }

  template <int kColumns>
  __device__ static void exclude_absent(Fragment<kColumns>& scores, int column, const TileMask<kTile>& mask,
                                        float absent = -kInfinity<float>) {
    if (mask.is_full) return;
    scores.for_each([&](float& x, int half, int offset, int) { x = mask.has(half, column + offset) ? x : absent; });
  }

  /// Comes before any sum of the scores' gradients, since no repair could take a NaN out of that. It goes by the
  /// weights, because keeping the mask's words for so long would take registers.
  template <class Part>
  __device__ static void clear_hidden(Part& score_grads, Part& weights, const TileMask<kTile>& mask) {
    if (mask.is_full) return;
    score_grads.for_each([&](float& x, int, int, int i) { x = weights[i] == 0 && isnan(x) ? 0 : x; });
  }

  /// Turns the weights' gradient into the scores', and applies dropout.
  template <class Part, class RecordOf, class KeyOf>
  __device__ void differentiate_softmax(Part& weights, Part& slopes, bool drops_any, const RecordOf& record_of,
                                        const KeyOf& key_of) const {
    if (!drops_any) {
      return slopes.for_each([&](float& x, int half, int offset, int i) {
        x = score_gradient(weights[i], x, record_of(half, offset).delta);
      });
    }
    slopes.for_each([&](float& x, int half, int offset, int i) {
      const QueryRecord record = record_of(half, offset);
      const bool keeps = p_.dropout.keeps(record.dropout_key, key_of(half, offset));
      x = score_gradient(weights[i], keeps ? x * dropout_scale() : 0, record.delta);
      weights[i] = keeps ? weights[i] : 0;
    });
  }

  template <class Pairs, class RecordOf, class KeyOf>
  __device__ void differentiate_square(Square& weights, Square& slopes, const Pairs& pairs, const RecordOf& record_of,
                                       const KeyOf& key_of) {
    Score<Square> score = with_terms(weights, pairs);
    weights = finished(score.value, pairs);
    exclude_absent(weights, pairs.column, pairs.mask);
    weights.for_each([&](float& x, int half, int offset, int) { x = record_of(half, offset).weight(x, to_log2); });
    if (sums_deltas()) {
      weights.for_each([&](float x, int half, int, int i) {
        weight_sums_[half] += x;
        if (has_function())
          unit_sums_[half].add_score(p_, pairs.linked(i), kDuty, x, score.value[i], factor_for_function());
      });
    }
    differentiate_softmax(weights, slopes, kIsGeneral && drops(), record_of, key_of);
    if (sums_deltas()) {
      clear_hidden(slopes, weights, pairs.mask);
      slopes.for_each([&](float x, int half, int, int) { row_sums_[half] += x; });
    }
    if (has_function()) {
      LinkedSums<kUsesScore> terms;
      slopes.for_each([&](float& x, int half, int, int i) {
        x = function_sums_[half].add_score(p_, pairs.linked(i), kDuty, x, score.value[i], factor_for_function(),
                                           &terms);
      });
      if constexpr (kOwnsKeys) terms.add_square(p_, function_sums_);
    }
    if (!may_use(kUsesTerms)) return;
    if constexpr (kIsGeneral && kOwnsKeys) {
      clear_hidden(slopes, weights, pairs.mask);
      pairs.add_to_bias_gradient(slopes);
      add_to_key_sums(slopes);
      add_to_term_gradients(p_.rule, slopes, pairs, term_sums_);
    }
    slopes = product_gradient(p_.rule, slopes, score.capped, pairs);
  }

  /// Each key's share of the scores' gradient, for the biases that all the queries share.
  template <int kColumns>
  __device__ void add_to_key_sums(Fragment<kColumns>& score_grads) {
    if (p_.queries_share_a_gradient()) score_grads.for_each([&](float x, int half, int, int) { row_sums_[half] += x; });
  }

  __device__ bool computes(Terms term) const { return (kTerm == Terms::any ? p_.rule.terms : kTerm) == term; }

  /// Stands for what only another variant needs.
  struct Unused {
    template <class... Arguments>
    __device__ explicit Unused(const Arguments&...) {}
  };

  const AttentionProblem& p_;
  const TileLaunch& launch_;
  const Band<kTile> band_;
  std::conditional_t<kIsStaged, FetchedBiases<T, kTile, kOwnsKeys>, Unused> fetched_;
  const BiasStarts starts_;
  TermSums<float> term_sums_;
  PositionShares<kTile, kOwnsKeys> shares_;
  /// For a thread's two rows. The second kind has the weights in place of the scores' gradients.
  LinkedSums<kUsesScore> function_sums_[2], unit_sums_[2];
  /// Of the scores' gradients and of the weights, along a thread's two rows.
  float row_sums_[2] = {}, weight_sums_[2] = {};
};

template <class Body>
void with_term(const ScoreRule& rule, const Body& body) {
  if (rule.terms == Terms::cap) return body.template operator()<Terms::cap>();
  if (rule.terms == Terms::alibi) return body.template operator()<Terms::alibi>();
  if (rule.terms == Terms::relative) return body.template operator()<Terms::relative>();
  body.template operator()<Terms::none>();
}

}  // namespace lacuna::detail::cuda
