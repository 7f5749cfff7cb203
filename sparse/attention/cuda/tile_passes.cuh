#pragma once

#include <numbers>

#include "lacuna/sparse/attention/cuda/fetched_biases.cuh"
#include "lacuna/sparse/attention/cuda/long_sums.cuh"
#include "lacuna/sparse/attention/cuda/tile_softmax.cuh"
#include "lacuna/sparse/attention/cuda/tile_squares.cuh"

// The maths of the passes, over any engine.

namespace lacuna::detail::cuda {

/// The gradients of very wide keys and values would not fit in the registers, so blocks share out their columns.
template <class Engine>
inline constexpr int kSlices =
    owns_keys(Engine::kPass) && Engine::kWidth > kWidestTile ? Engine::kWidth / kWidestTile : 1;

template <class Engine, Variant kVariant>
class TileWorker {
 public:
  using T = typename Engine::Element;
  static constexpr int kTile = Engine::kTile;
  using Scores = Fragment<kTile>;
  using Result = Fragment<Engine::kWidth / kSlices<Engine>>;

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
    const std::uint32_t keys[2] = {dropout_key(0), dropout_key(1)};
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
    for_tiles(carry_sums, [&](Scores& scores, Scores& /*slopes*/, int left, const TileMask<kTile>& mask) {
      engine_.wait(scores);
      adjust(scores, left, mask);
      softmax.exponentiate(scores, out);
      if (drops())
        scores.for_each([&](float& x, int half, int offset, int) {
          x = p_.dropout.keeps(keys[half], left + Scores::first_column() + offset) ? x : 0;
        });
      engine_.add_product(out, Rounded<T, kTile>(scores), 1);
      engine_.wait(out);
    });

    float factors[2];
    for (int half = 0; half < 2; ++half)
      factors[half] = dropout_scale() * softmax.finish(p_, band_.head, band_.row(half), half);
    Head part = band_.head;
    part.batch += blockIdx.y * p_.q.batch;
    store_rows<T>(p_.out, part, band_.row(0), out, factors);
  }

  __device__ void differentiate_queries() {
    const auto record_of = [&](int half) { return find_record<T, Engine::kWidth>(p_, band_.head, band_.row(half)); };
    const QueryRecord records[2] = {record_of(0), record_of(1)};
    write_records(p_, launch_, band_.head, band_.row(0), records);
    Result q_grad{};
    volatile float earlier[Result::kSize];
    const auto carry_sums = [&](Carry step) { carry(step, earlier, q_grad); };
    for_tiles(carry_sums, [&](Scores& scores, Scores& slopes, int left, const TileMask<kTile>& mask) {
      differentiate_tile(
          scores, slopes, left, mask, [&](int half, int) -> auto& { return records[half]; },
          [&](int, int offset) { return left + Scores::first_column() + offset; });
      engine_.add_product(q_grad, Rounded<T, kTile>(slopes), 0);
      engine_.wait(q_grad);
    });
    store_rows<T>(p_.q_grad, band_.head, band_.row(0), q_grad, {p_.rule.scale.narrow, p_.rule.scale.narrow});
  }

  /// Here a tile of scores is [keys, queries].
  __device__ void differentiate_keys() {
    Result k_grad{}, v_grad{};
    volatile float earlier[2][Result::kSize];
    const auto carry_sums = [&](Carry step) { carry(step, earlier[0], k_grad), carry(step, earlier[1], v_grad); };
    for_tiles(carry_sums, [&](Scores& scores, Scores& slopes, int left, const TileMask<kTile>& mask) {
      const QueryRecord* records = engine_.records() + Scores::first_column();
      differentiate_tile(
          scores, slopes, left, mask, [&](int, int offset) -> auto& { return records[offset]; },
          [&](int half, int) { return band_.row(half); });

      const Rounded<T, kTile> weights(scores), score_grads(slopes);
      // In the other order ptxas runs out of registers, and then makes each product wait for the one before.
      engine_.add_product(k_grad, score_grads, 0);
      engine_.add_product(v_grad, weights, 1);
      if constexpr (Engine::kPass == TilePass::keys_and_queries) engine_.share(score_grads);
      if constexpr (kIsStaged) {
        fetched_.add_to_gradient(slopes, left);
        add_to_key_sums(slopes);
      }
      engine_.wait(v_grad, k_grad);
    });
    if (!kIsPlain && slice() == 0) hand_in_sums();
    const int column = slice() * kWidestTile;
    store_rows<T>(p_.v_grad, band_.head, band_.row(0), v_grad, {dropout_scale(), dropout_scale()}, column);
    store_rows<T>(p_.k_grad, band_.head, band_.row(0), k_grad, {p_.rule.scale.narrow, p_.rule.scale.narrow}, column);
  }

 private:
  static constexpr bool kIsPlain = kVariant == Variant::plain, kIsStaged = kVariant == Variant::staged,
                        kIsComputed = kVariant == Variant::computed, kIsGeneral = kVariant == Variant::general,
                        kCarries = sizeof(T) == 4, kOwnsKeys = owns_keys(Engine::kPass);

  /// For each of this group's tiles, starts the products of the own matrices with the streamed ones, and calls
  /// body(first product, second product, the tile's first column, mask).
  template <class CarrySums, class Body>
  __device__ void for_tiles(const CarrySums& carry_sums, const Body& body) {
    if (band_.count == 0) return;
    int visits = 0;
    int next_number = band_.mask_number(0);
    next_left_ = band_.left(0);
    fetch_next();
    for (int step = 0; step < band_.count; ++step) {
      const int number = next_number, left = next_left_, next = min(step + 1, band_.count - 1);
      next_number = band_.mask_number(next);
      if constexpr (!kIsPlain) next_left_ = band_.left(next);
      engine_.acquire(step);
      if (number == kAbsentTile) {
        engine_.skip(step);
        fetch_next();
        continue;
      }
      const TileMask<kTile> mask(launch_.lists, band_, number);
      Scores scores, slopes;
      engine_.multiply_own(scores, 0);
      if constexpr (Engine::kPass != TilePass::forward) engine_.multiply_own(slopes, 1);
      engine_.refill(step);
      body(scores, slopes, left, mask);
      if (kCarries && ++visits % kTilesBetweenCarries == 0)
        carry_sums(visits == kTilesBetweenCarries ? Carry::first : Carry::next);
    }
    if (kCarries && visits >= kTilesBetweenCarries) carry_sums(Carry::back);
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
  __device__ void adjust(Scores& scores, int left, const TileMask<kTile>& mask) {
    const auto score = [&](int column, const auto& pairs) {
      square_in(scores, column) = score_of(p_.rule, square_in(scores, column), pairs).value;
    };
    if constexpr (kIsStaged) fetched_.score(p_.rule, scores);
    if constexpr (kIsGeneral) for_squares<Terms::any>(left, mask, score);
    if constexpr (kIsComputed) {
      if (p_.rule.terms == Terms::alibi)
        for_squares<Terms::alibi>(left, mask, score);
      else if (p_.rule.terms == Terms::relative)
        for_squares<Terms::relative>(left, mask, score);
      else if (Engine::kPass == TilePass::forward && p_.rule.is_capped)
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
    const bool goes_by_squares = kIsGeneral || (kIsComputed && p_.rule.is_capped);
    engine_.template wait<1>(weights);
    if (!goes_by_squares) {
      adjust(weights, left, mask);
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
    if (kIsComputed && kOwnsKeys && slice() == 0 &&
        (p_.rule.alibi_slopes.grad != nullptr || p_.rule.relative_bias.grad != nullptr)) {
      for_squares<Terms::any>(left, mask, [&](int column, const auto& pairs) {
        add_to_term_gradients(p_.rule, square_in(slopes, column), pairs, term_sums_);
      });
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
    if (kIsGeneral && kOwnsKeys && slice() == 0) {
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
    if constexpr (!kIsStaged) {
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

  __device__ static int slice() { return kSlices<Engine> > 1 ? blockIdx.y : 0; }
  __device__ bool drops() const { return (kIsGeneral || kIsComputed) && p_.dropout.drops_any(); }
  __device__ float dropout_scale() const { return kIsGeneral || kIsComputed ? launch_.dropout_scale : 1; }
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

template <class Engine, Variant kVariant>
__global__ void __maxnreg__(Engine::most_registers(kVariant))
    tile_kernel(const __grid_constant__ AttentionProblem problem, const __grid_constant__ TileLaunch launch,
                const __grid_constant__ typename Engine::Sources sources) {
  TileWorker<Engine, kVariant> worker(problem, launch, sources);
  if constexpr (Engine::kPass == TilePass::forward) worker.forward();
  if constexpr (Engine::kPass == TilePass::queries) worker.differentiate_queries();
  if constexpr (Engine::kPass == TilePass::keys) worker.differentiate_keys();
}

/// Launches whichever of these variants the work names.
template <class Engine, Variant... kVariants>
void launch_tiles(const AttentionProblem& problem, const TileLaunch& work) {
  void (*kernel)(AttentionProblem, TileLaunch, typename Engine::Sources) = nullptr;
  ((kernel = work.variant == kVariants ? tile_kernel<Engine, kVariants> : kernel), ...);
  Grid grid(work.heads * work.lists.bands, work.lists.groups * Engine::kTile * 2, Engine::shared_bytes(work));
  grid.layers = work.splits * kSlices<Engine>;
  launch(kernel, grid, problem, work, typename Engine::Sources(work));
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
