#pragma once

#include <numbers>

#include "lacuna/sparse/attention/cuda/fetched_biases.cuh"
#include "lacuna/sparse/attention/cuda/long_sums.cuh"
#include "lacuna/sparse/attention/cuda/tile_softmax.cuh"
#include "lacuna/sparse/attention/cuda/tile_squares.cuh"

// The maths of the passes, over any engine.

namespace lacuna::detail::cuda {

/// The gradients of very wide keys and values would not both fit in the registers, so each has blocks of its own.
template <class Engine>
inline constexpr bool kFindsValuesApart = owns_keys(Engine::kPass) && Engine::kWidth > kWidestTile;

/// Where registers are short, the computed variant is compiled for each term. With Terms::any, it looks at the rule.
template <class Engine, Variant kVariant, Terms kTerm = Terms::any>
class TileWorker {
 public:
  using T = typename Engine::Element;
  static constexpr int kTile = Engine::kTile;
  using Scores = Fragment<kTile>;
  using Result = Fragment<Engine::kWidth>;

  __device__ TileWorker(const AttentionProblem& problem, const TileLaunch& launch,
                        const typename Engine::Sources& sources)
      : p_(problem),
        launch_(launch),
        band_(problem, launch),
        engine_(sources, launch, band_),
        fetched_(problem, launch, band_),
        starts_(kIsGeneral ? BiasStarts(problem, band_.head) : BiasStarts()),
        to_log2_(std::numbers::log2e_v<float> * (kIsStaged ? 1 : problem.rule.unit.narrow)) {}

  __device__ void forward() {
    Result out{};
    OnlineSoftmax softmax{to_log2_};
    std::uint32_t keys[2] = {dropout_key(0), dropout_key(1)};
    volatile float earlier[Result::kSize], earlier_totals[2], earlier_tops[2];
    const auto carry_sums = [&](Carry step) {
      float kept[2];
      for (int half = 0; half < 2; ++half) {
        kept[half] =
            step == Carry::first ? 0 : fast_exp2((earlier_tops[half] - finite_top(softmax.tops[half])) * to_log2_);
        earlier_tops[half] = softmax.tops[half];
        carry(step, earlier_totals[half], softmax.totals[half], kept[half]);
      }
      carry(step, earlier, out, kept);
    };
    for_tiles<1>(carry_sums, [&](Scores& scores, Scores& /*slopes*/, int left, const TileMask<kTile>& mask) {
      engine_.wait(scores);
      adjust<true>(scores, left, mask);
      softmax.exponentiate(scores, out);
      if (drops()) {
        // Otherwise the compiler would keep a part of each element's hash in a register of its own.
        asm volatile("" : "+r"(keys[0]), "+r"(keys[1]));
        scores.for_each([&](float& x, int half, int offset, int) {
          x = p_.dropout.keeps(keys[half], left + Scores::first_column() + offset) ? x : 0;
        });
      }
      engine_.add_product(out, Rounded<T, kTile>(scores), 1);
      engine_.wait(out);
    });

    float factors[2];
    for (int half = 0; half < 2; ++half)
      factors[half] = dropout_scale() * softmax.finish(p_, band_.head, band_.row(half), half);
    store_rows<T>(p_.out, head_of_part(), band_.row(0), out, factors);
  }

  __device__ void differentiate_queries() {
    QueryRecord records[2];
    find_records<T, Engine::kWidth>(p_, band_.head, band_.row(0), records);
    if (blockIdx.y == 0) write_records(p_, launch_, band_.head, band_.row(0), records);
    Result q_grad{};
    volatile float earlier[Result::kSize];
    const auto carry_sums = [&](Carry step) { carry(step, earlier, q_grad); };
    for_tiles<2>(carry_sums, [&](Scores& scores, Scores& slopes, int left, const TileMask<kTile>& mask) {
      differentiate_tile(
          scores, slopes, left, mask, [&](int half, int) -> auto& { return records[half]; },
          [&](int, int offset) { return left + Scores::first_column() + offset; });
      engine_.add_product(q_grad, Rounded<T, kTile>(slopes), 0);
      engine_.wait(q_grad);
    });
    store_rows<T>(p_.q_grad, head_of_part(), band_.row(0), q_grad, {p_.rule.scale.narrow, p_.rule.scale.narrow});
  }

  /// Here a tile of scores is [keys, queries].
  __device__ void differentiate_keys() {
    Result k_grad{}, v_grad{};
    volatile float earlier[2][Result::kSize];
    const auto carry_sums = [&](Carry step) {
      carry(step, earlier[0], k_grad);
      if constexpr (!kFindsValuesApart<Engine>) carry(step, earlier[1], v_grad);
    };
    for_tiles<2>(carry_sums, [&](Scores& scores, Scores& slopes, int left, const TileMask<kTile>& mask) {
      const QueryRecord* records = engine_.records() + Scores::first_column();
      differentiate_tile(
          scores, slopes, left, mask, [&](int, int offset) -> auto& { return records[offset]; },
          [&](int half, int) { return band_.row(half); });

      const Rounded<T, kTile> weights(scores), score_grads(slopes);
      // In the other order ptxas runs out of registers, and then makes each product wait for the one before.
      engine_.add_product(k_grad, score_grads, 0);
      if constexpr (!kFindsValuesApart<Engine>) engine_.add_product(v_grad, weights, 1);
      if constexpr (Engine::kPass == TilePass::keys_and_queries) engine_.share(score_grads);
      if constexpr (kIsStaged) {
        fetched_.add_to_gradient(slopes, left);
        add_to_key_sums(slopes);
      }
      if constexpr (kFindsValuesApart<Engine>)
        engine_.wait(k_grad);
      else
        engine_.wait(v_grad, k_grad);
    });
    if constexpr (!kIsPlain) hand_in_sums();
    if constexpr (!kFindsValuesApart<Engine>) store_key_rows(p_.v_grad, v_grad, dropout_scale());
    store_key_rows(p_.k_grad, k_grad, p_.rule.scale.narrow);
  }

  __device__ void differentiate_values() {
    Result v_grad{};
    volatile float earlier[Result::kSize];
    const auto carry_sums = [&](Carry step) { carry(step, earlier, v_grad); };
    for_tiles<1>(carry_sums, [&](Scores& weights, Scores& /*slopes*/, int left, const TileMask<kTile>& mask) {
      const QueryRecord* records = engine_.records() + Scores::first_column();
      engine_.wait(weights);
      adjust<true>(weights, left, mask);
      weights.for_each([&](float& x, int, int offset, int) { x = records[offset].weight(x, to_log2_); });
      if (drops())
        weights.for_each([&](float& x, int half, int offset, int) {
          x = p_.dropout.keeps(records[offset].dropout_key, band_.row(half)) ? x : 0;
        });
      engine_.add_product(v_grad, Rounded<T, kTile>(weights), 1);
      engine_.wait(v_grad);
    });
    store_key_rows(p_.v_grad, v_grad, dropout_scale());
  }

 private:
  static constexpr bool kIsPlain = kVariant == Variant::plain, kIsStaged = kVariant == Variant::staged,
                        kIsComputed = kVariant == Variant::computed, kIsGeneral = kVariant == Variant::general,
                        kCarries = sizeof(T) == 4, kOwnsKeys = owns_keys(Engine::kPass);
  static constexpr bool kMayDrop =
      kIsGeneral || (kIsComputed && (kTerm == Terms::any || computes_with_dropout(kTerm, Engine::kWidth)));

  /// For each of this group's tiles, starts the products of the own matrices with the streamed ones, and calls
  /// body(first product, second product, the tile's first column, mask).
  template <int kProducts, class CarrySums, class Body>
  __device__ void for_tiles(const CarrySums& carry_sums, const Body& body) {
    if (band_.count == 0) return;
    int visits = 0;
    int next_number = band_.mask_number(0);
    next_left_ = band_.left(0);
    fetch_next();
    for (int step = 0; step < band_.count; ++step) {
      const int number = next_number, left = next_left_;
      const auto look_ahead = [&] {
        const int next = min(step + 1, band_.count - 1);
        next_number = band_.mask_number(next);
        if constexpr (!kIsPlain) next_left_ = band_.left(next);
      };
      if constexpr (!Engine::kRunsOn) look_ahead();
      engine_.acquire(step);
      if (number == kAbsentTile) {
        if constexpr (Engine::kRunsOn) look_ahead();
        engine_.skip(step);
        fetch_next();
        continue;
      }
      Scores scores, slopes;
      const auto multiply = [&] {
        engine_.multiply_own(scores, 0);
        if constexpr (kProducts == 2) engine_.multiply_own(slopes, 1);
      };
      // Products that run on by themselves start first, and hide the reading of the lists.
      if constexpr (Engine::kRunsOn) multiply(), look_ahead();
      const TileMask<kTile> mask(launch_.lists, band_, number);
      if constexpr (!Engine::kRunsOn) multiply();
      engine_.refill(step);
      body(scores, slopes, left, mask);
      if (kCarries && ++visits % kTilesBetweenCarries == 0)
        carry_sums(visits == kTilesBetweenCarries ? Carry::first : Carry::next);
    }
    if (kCarries && visits >= kTilesBetweenCarries) carry_sums(Carry::back);
  }

  /// The results of split keys follow each other as further samples would.
  __device__ Head head_of_part() const {
    Head part = band_.head;
    part.batch += blockIdx.y * p_.q.batch;
    return part;
  }

  __device__ void store_key_rows(const Heads& gradient, Result& rows, float factor) const {
    Head head = band_.head;
    if (launch_.folds > 1) head.query = static_cast<unsigned>(head.query) / static_cast<unsigned>(launch_.folds);
    store_rows<T>(gradient, head, band_.row(0), rows, {factor, factor});
  }

  __device__ void fetch_next() {
    if constexpr (kIsStaged) fetched_.fetch(next_left_);
  }

  /// Calls body(the square's first column, its pairs).
  template <Terms kTerms, class Body>
  __device__ void for_squares(int left, const TileMask<kTile>& mask, const Body& body) const {
#pragma unroll
    for (int column = 0; column < kTile; column += 16)
      body(column, SquarePairs<T, kTile, kOwnsKeys, kTerms>{p_.rule, band_, starts_, mask, left, column});
  }

  template <int kColumns>
  __device__ static void exclude_absent(Fragment<kColumns>& scores, int column, const TileMask<kTile>& mask) {
    if (mask.is_full) return;
    scores.for_each(
        [&](float& x, int half, int offset, int) { x = mask.has(half, column + offset) ? x : -kInfinity<float>; });
  }

  /// Turns the products into the scores. A plain rule leaves them as they are.
  template <bool kMayCap>
  __device__ void adjust(Scores& scores, int left, const TileMask<kTile>& mask) {
    const auto score = [&](int column, const auto& pairs) {
      square_in(scores, column) = score_of(p_.rule, square_in(scores, column), pairs).value;
    };
    if constexpr (kIsStaged) fetched_.score(p_.rule, scores);
    if constexpr (kIsGeneral) for_squares<Terms::any>(left, mask, score);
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
    const bool goes_by_squares = kIsGeneral || (kIsComputed && computes(Terms::cap));
    engine_.template wait<1>(weights);
    if (!goes_by_squares) {
      adjust<false>(weights, left, mask);
      weights.for_each([&](float& x, int half, int offset, int) { x = record_of(half, offset).weight(x, to_log2_); });
    }
    engine_.wait(slopes, weights);
    if (goes_by_squares) {
      return for_squares<kIsGeneral ? Terms::any : Terms::cap>(left, mask, [&](int column, const auto& pairs) {
        differentiate_square(
            square_in(weights, column), square_in(slopes, column), pairs,
            [&](int half, int offset) -> auto& { return record_of(half, column + offset); },
            [&](int half, int offset) { return key_of(half, column + offset); });
      });
    }
    differentiate_softmax(weights, slopes, drops(), record_of, key_of);
    if constexpr (kIsComputed && kOwnsKeys) {
      const auto add = [&](int column, const auto& pairs) {
        add_to_term_gradients(p_.rule, square_in(slopes, column), pairs, term_sums_);
      };
      if (computes(Terms::alibi) && p_.rule.alibi_slopes.grad != nullptr) for_squares<Terms::alibi>(left, mask, add);
      if (computes(Terms::relative) && p_.rule.relative_bias.grad != nullptr)
        for_squares<Terms::relative>(left, mask, add);
    }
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
      const QueryRecord& record = record_of(half, offset);
      const bool keeps = p_.dropout.keeps(record.dropout_key, key_of(half, offset));
      x = score_gradient(weights[i], keeps ? x * dropout_scale() : 0, record.delta);
      weights[i] = keeps ? weights[i] : 0;
    });
  }

  template <class Pairs, class RecordOf, class KeyOf>
  __device__ void differentiate_square(Square& weights, Square& slopes, const Pairs& pairs, const RecordOf& record_of,
                                       const KeyOf& key_of) {
    const Score<Square> score = score_of(p_.rule, weights, pairs);
    weights = score.value;
    exclude_absent(weights, pairs.column, pairs.mask);
    weights.for_each([&](float& x, int half, int offset, int) { x = record_of(half, offset).weight(x, to_log2_); });
    differentiate_softmax(weights, slopes, kIsGeneral && drops(), record_of, key_of);
    if constexpr (kIsGeneral && kOwnsKeys) {
      pairs.add_to_bias_gradient(slopes);
      add_to_key_sums(slopes);
      add_to_term_gradients(p_.rule, slopes, pairs, term_sums_);
    }
    slopes = product_gradient(p_.rule, slopes, score.capped, pairs);
  }

  /// Each key's share of the scores' gradient, for the biases that all the queries share.
  template <int kColumns>
  __device__ void add_to_key_sums(Fragment<kColumns>& score_grads) {
    if (p_.queries_share_a_gradient()) score_grads.for_each([&](float x, int half, int, int) { key_sums_[half] += x; });
  }

  __device__ void hand_in_sums() {
    if constexpr (!kIsStaged && kTerm != Terms::none && kTerm != Terms::cap) {
      term_sums_.hand_in(p_.rule, band_.head, [](float x) {
        x = across_lanes(x, Plus());
        return threadIdx.x % kWarp == 0 ? x : 0;
      });
    }
    for (int half = 0; half < 2 && !kIsComputed && p_.queries_share_a_gradient(); ++half) {
      const float total = across_lanes(key_sums_[half], Plus(), 4);
      if (threadIdx.x % 4 == 0 && band_.row(half) < p_.k.rows)
        add_to_key_biases(p_.rule, band_.head, band_.row(half), total);
    }
  }

  __device__ bool computes(Terms term) const { return (kTerm == Terms::any ? p_.rule.terms : kTerm) == term; }
  __device__ bool drops() const { return kMayDrop && p_.dropout.drops_any(); }
  __device__ float dropout_scale() const { return kMayDrop ? launch_.dropout_scale : 1; }
  __device__ std::uint32_t dropout_key(int half) const {
    return drops() ? p_.dropout.row_key(band_.head.flat * p_.q.rows + band_.row(half)) : 0;
  }

  /// Stands for what only another variant needs.
  struct Unused {
    template <class... Arguments>
    __device__ explicit Unused(const Arguments&...) {}
  };

  const AttentionProblem& p_;
  const TileLaunch& launch_;
  const Band<kTile> band_;
  Engine engine_;
  std::conditional_t<kIsStaged, FetchedBiases<T, kTile, kOwnsKeys>, Unused> fetched_;
  const BiasStarts starts_;
  const float to_log2_;
  int next_left_;
  TermSums<float> term_sums_;
  float key_sums_[2] = {};
};

template <class Engine, Variant kVariant, Terms kTerm = Terms::any>
__global__ void __maxnreg__(Engine::most_registers(kVariant))
    tile_kernel(const __grid_constant__ AttentionProblem problem, const __grid_constant__ TileLaunch launch,
                const __grid_constant__ typename Engine::Sources sources) {
  TileWorker<Engine, kVariant, kTerm> worker(problem, launch, sources);
  if constexpr (Engine::kPass == TilePass::forward) worker.forward();
  if constexpr (Engine::kPass == TilePass::queries) worker.differentiate_queries();
  if constexpr (kFindsValuesApart<Engine>) {
    if (blockIdx.y == 1) return worker.differentiate_values();
  }
  if constexpr (Engine::kPass == TilePass::keys) worker.differentiate_keys();
}

template <class Engine>
using TileKernel = void (*)(AttentionProblem, TileLaunch, typename Engine::Sources);

template <class Engine>
void launch_tile_kernel(TileKernel<Engine> kernel, const AttentionProblem& problem, const TileLaunch& work) {
  Grid grid(work.heads * work.lists.bands, work.lists.groups * Engine::kTile * 2, Engine::shared_bytes(work));
  grid.layers = kFindsValuesApart<Engine> ? 2 : work.splits;
  launch(kernel, grid, problem, work, typename Engine::Sources(work));
}

/// Launches whichever of these variants the work names.
template <class Engine, Variant... kVariants>
void launch_tiles(const AttentionProblem& problem, const TileLaunch& work) {
  ((work.variant == kVariants ? launch_tile_kernel<Engine>(tile_kernel<Engine, kVariants>, problem, work) : void()),
   ...);
}

template <class Body>
void with_term(const ScoreRule& rule, const Body& body) {
  if (rule.terms == Terms::cap) return body.template operator()<Terms::cap>();
  if (rule.terms == Terms::alibi) return body.template operator()<Terms::alibi>();
  if (rule.terms == Terms::relative) return body.template operator()<Terms::relative>();
  body.template operator()<Terms::none>();
}

/// Narrower rows are padded.
template <class Body>
void with_width(const AttentionProblem& problem, const Body& body) {
  const int64_t width = std::max(problem.q.width, problem.v.width);
  if (width <= 32) return body.template operator()<32>();
  if (width <= 64) return body.template operator()<64>();
  body.template operator()<kWidestTile>();
}

/// Picks among the instances of an engine for 16 bits.
template <template <class, int, TilePass> class Engine, Variant... kVariants>
void launch_pass(TilePass pass, const AttentionProblem& problem, const TileLaunch& work) {
  with_pass(pass, [&]<TilePass kPass>() {
    with_half_type(problem.dtype, [&]<class T>() {
      with_width(problem, [&]<int kWidth>() { launch_tiles<Engine<T, kWidth, kPass>, kVariants...>(problem, work); });
    });
  });
}

}  // namespace lacuna::detail::cuda
