#pragma once

#include "lacuna/sparse/attention/cuda/tiles/online_softmax.cuh"
#include "lacuna/sparse/attention/cuda/tiles/scores.cuh"

// The passes, over any engine.

namespace lacuna::detail::cuda {

/// The gradients of very wide keys and values would not both fit in the registers, so each has blocks of its own.
template <class Engine>
inline constexpr bool kFindsValuesApart = owns_keys(Engine::kPass) && Engine::kWidth > kWidestTile;

template <class Engine, Variant kVariant, Terms kTerm = Terms::any>
class TileWorker {
 public:
  using T = typename Engine::Element;
  static constexpr int kTile = Engine::kTile;
  using Scores = Fragment<kTile>;
  using Result = Fragment<Engine::kWidth>;

  __device__ TileWorker(const AttentionProblem& problem, const TileLaunch& launch,
                        const typename Engine::Sources& sources, const Band<kTile>& band)
      : p_(problem), launch_(launch), band_(band), engine_(sources, launch, band_), maths_(problem, launch, band_) {}

  __device__ void forward() {
    Result out{};
    OnlineSoftmax softmax{maths_.to_log2};
    if constexpr (kMayContinue) {
      if (p_.continues) softmax.resume<T>(p_, band_.head, own_rows(), out);
    }
    uint32_t keys[2] = {dropout_key(0), dropout_key(1)};
    volatile float earlier[Result::kSize], earlier_totals[2], earlier_tops[2];
    const auto carry_sums = [&](Carry step) {
      float kept[2];
      for (int half = 0; half < 2; ++half) {
        kept[half] = step == Carry::first
                         ? 0
                         : fast_exp2((earlier_tops[half] - finite_top(softmax.tops[half])) * maths_.to_log2);
        earlier_tops[half] = softmax.tops[half];
        carry(step, earlier_totals[half], softmax.totals[half], kept[half]);
      }
      carry(step, earlier, out, kept);
    };
    for_tiles<1>(carry_sums, [&](Scores& scores, Scores& /*slopes*/, int left, const TileMask<kTile>& mask) {
      engine_.wait(scores);
      maths_.template adjust<true>(scores, left, mask);
      if constexpr (kIsHalf<T> && Engine::kWidth <= (kVariant == Variant::plain ? 64 : kIsLinked ? 32 : 0)) {
        if (!maths_.drops()) {
          engine_.add_product(out, softmax.guess_weights<T>(scores, out), 1);
          return engine_.wait(out);
        }
      }
      softmax.exponentiate(scores, out);
      if (maths_.drops()) {
        // Otherwise the compiler would keep a part of each element's hash in a register of its own.
        asm volatile("" : "+r"(keys[0]), "+r"(keys[1]));
        scores.for_each([&](float& x, int half, int offset, int) {
          x = p_.dropout.keeps(keys[half], left + Scores::first_column() + offset) ? x : 0;
        });
      }
      engine_.add_product(out, Rounded<T, kTile>(scores), 1);
      engine_.wait(out);
    });

    const RowPair rows = own_rows();
    float factors[2];
    for (int half = 0; half < 2; ++half)
      factors[half] = maths_.dropout_scale() * softmax.finish(p_, band_.head, rows[half], half);
    store_rows<T>(p_.out, head_of_part(), rows, out, factors);
    watch(p_, out.values);
  }

  __device__ void differentiate_queries() {
    RowPair rows = own_rows();
    const RowRecords records = find_records<T, Engine::kWidth>(p_, band_.head, band_.row(0), rows);
    for (int half = 0; half < 2 && blockIdx.y == 0 && threadIdx.x % 4 == 0; ++half)
      keep_record(half, rows, records.own[half]);
    Result q_grad{};
    volatile float earlier[Result::kSize];
    const auto carry_sums = [&](Carry step) { carry(step, earlier, q_grad); };
    for_tiles<2>(carry_sums, [&](Scores& scores, Scores& slopes, int left, const TileMask<kTile>& mask) {
      maths_.differentiate_tile(scores, slopes, left, mask, records,
                                [&](int, int offset) { return left + Scores::first_column() + offset; });
      engine_.add_product(q_grad, Rounded<T, kTile>(slopes), 0);
      engine_.wait(q_grad);
    });
    rows = own_rows();  // Rather than keep them in registers.
    store_gradient(p_.q_grad, head_of_part(), rows, q_grad, p_.rule.scale.narrow);
    if (!maths_.sums_deltas()) return maths_.hand_in_function_sums(0), maths_.hand_in_function_sums(1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      QueryRecord record = records.own[half];
      const float product = maths_.out_grad_dot_out(half, record.delta);
      if (rows[half] >= 0) record.delta = p_.delta_of(p_.place_of(band_.head, rows[half]), product);
      maths_.hand_in_function_sums(half, records.own[half].delta - record.delta);
      if (threadIdx.x % 4 == 0 && rows[half] >= 0) keep_record(half, rows, record);
    }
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
      const ColumnRecords<kTile> records{engine_.records()};
      maths_.differentiate_tile(scores, slopes, left, mask, records, [&](int half, int) { return band_.row(half); });

      const Rounded<T, kTile> weights(scores), score_grads(slopes);
      // In the other order ptxas runs out of registers, and then makes each product wait for the one before.
      engine_.add_product(k_grad, score_grads, 0);
      if constexpr (!kFindsValuesApart<Engine>) engine_.add_product(v_grad, weights, 1);
      maths_.add_to_staged_gradients(slopes, left);
      if constexpr (kFindsValuesApart<Engine>)
        engine_.wait(k_grad);
      else
        engine_.wait(v_grad, k_grad);
    });
    maths_.hand_in_sums();
    const RowPair rows = own_rows();
    if constexpr (!kFindsValuesApart<Engine>) store_key_rows(p_.v_grad, rows, v_grad, maths_.dropout_scale());
    store_key_rows(p_.k_grad, rows, k_grad, p_.rule.scale.narrow);
  }

  __device__ void differentiate_values() {
    Result v_grad{};
    volatile float earlier[Result::kSize];
    const auto carry_sums = [&](Carry step) { carry(step, earlier, v_grad); };
    for_tiles<1>(carry_sums, [&](Scores& weights, Scores& /*slopes*/, int left, const TileMask<kTile>& mask) {
      const ColumnRecords<kTile> records{engine_.records()};
      engine_.wait(weights);
      maths_.template adjust<true>(weights, left, mask);
      turn_into_weights(weights, records, records.have_tops(), maths_.to_log2);
      if (maths_.drops())
        weights.for_each([&](float& x, int half, int offset, int) {
          x = p_.dropout.keeps(records(half, offset).dropout_key, band_.row(half)) ? x : 0;
        });
      engine_.add_product(v_grad, Rounded<T, kTile>(weights), 1);
      engine_.wait(v_grad);
    });
    store_key_rows(p_.v_grad, own_rows(), v_grad, maths_.dropout_scale());
  }

 private:
  /// An engine that holds a whole room of windows has bands of one group, and keeps the records itself.
  static constexpr bool kIsInRoom = requires(Engine engine) { engine.own_records(); };
  static constexpr bool kCarries = sizeof(T) == 4, kMayContinue = Engine::kWorksInPlace;

  /// For each of this group's tiles, starts the products of the own matrices with the streamed ones, and calls
  /// body(first product, second product, the tile's first column, mask).
  template <int kProducts, class CarrySums, class Body>
  __device__ void for_tiles(const CarrySums& carry_sums, const Body& body) {
    if (band_.count == 0) return;
    int visits = 0;
    int next_number = band_.mask_number(0);
    maths_.next_left = band_.left(0);
    maths_.fetch_next();
    for (int step = 0; step < band_.count; ++step) {
      const int number = next_number, left = maths_.next_left;
      const auto look_ahead = [&] {
        const int next = min(step + 1, band_.count - 1);
        next_number = band_.mask_number(next);
        if constexpr (kVariant != Variant::plain || kIsInRoom) maths_.next_left = band_.left(next);
      };
      if constexpr (!Engine::kRunsOn) look_ahead();
      maths_.prefetch(left);
      engine_.acquire(step, left);
      if (!kIsInRoom && number == kAbsentTile) {
        if constexpr (Engine::kRunsOn) look_ahead();
        engine_.refill(step);
        maths_.fetch_next();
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
      maths_.share_out_positions(left);
      engine_.refill(step);
      body(scores, slopes, left, mask);
      if (kCarries && ++visits % kTilesBetweenCarries == 0)
        carry_sums(visits == kTilesBetweenCarries ? Carry::first : Carry::next);
    }
    if (kCarries && visits >= kTilesBetweenCarries) carry_sums(Carry::back);
  }

  __device__ RowPair own_rows() const {
    if constexpr (kIsInRoom)
      return engine_.own_rows();
    else
      return {band_.row(0), (owns_keys(Engine::kPass) ? p_.k : p_.q).rows,
              kMayContinue ? launch_.own_order : SlotOrder()};
  }

  __device__ void keep_record(int half, const RowPair& rows, const QueryRecord& record) const {
    if constexpr (kIsInRoom)
      write_record(*engine_.own_records(), band_.row(half), record);
    else
      write_record(launch_, band_.head, band_.row(half), record);
    keep_delta(p_, band_.head, rows[half], record.delta);
  }

  /// The gradient of the keys or of the values has one head for each fold.
  __device__ void store_key_rows(const Heads& to, const RowPair& rows, Result& gradient, float factor) const {
    Head head = band_.head;
    if (!kIsInRoom && launch_.folds > 1)
      head.query = static_cast<unsigned>(head.query) / static_cast<unsigned>(launch_.folds);
    store_gradient(to, head, rows, gradient, factor);
  }

  __device__ void store_gradient(const Heads& to, const Head& head, const RowPair& rows, Result& gradient,
                                 float factor) const {
    if (kMayContinue && p_.continues)
      store_rows<T, kMayContinue>(to, head, rows, gradient, {factor, factor});
    else
      store_rows<T>(to, head, rows, gradient, {factor, factor});
    watch(p_, gradient.values);
  }

  /// The results of split keys follow each other as further samples would.
  __device__ Head head_of_part() const {
    Head part = band_.head;
    if constexpr (!kIsInRoom) part.batch += blockIdx.y * p_.q.batch;
    return part;
  }

  __device__ uint32_t dropout_key(int half) const {
    return maths_.drops() ? p_.dropout.row_key(band_.head.flat * p_.q.rows + band_.row(half)) : 0;
  }

  const AttentionProblem& p_;
  const TileLaunch& launch_;
  const Band<kTile> band_;
  Engine engine_;
  TileScores<Engine, kVariant, kTerm> maths_;
};

/// It is then set up while the last blocks run.
__device__ inline void let_repair_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The linker is told its limit, which depends on the options.
#ifdef LACUNA_LINKED
#define LACUNA_MOST_REGISTERS(count)
#else
#define LACUNA_MOST_REGISTERS(count) __maxnreg__(count)
#endif

template <class Engine, Variant kVariant, Terms kTerm = Terms::any>
__global__ void LACUNA_MOST_REGISTERS(Engine::most_registers(kVariant))
    tile_kernel(const __grid_constant__ AttentionProblem problem, const __grid_constant__ TileLaunch launch,
                const __grid_constant__ typename Engine::Sources sources) {
  let_repair_start();
  TileWorker<Engine, kVariant, kTerm> worker(problem, launch, sources, {problem, launch});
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
static void launch_tile_kernel(TileKernel<Engine> kernel, const AttentionProblem& problem, const TileLaunch& work) {
  Grid grid(work.heads * work.lists.bands, work.lists.groups * Engine::kTile * 2, Engine::shared_bytes(work));
  grid.layers = kFindsValuesApart<Engine> ? 2 : work.splits;
  const bool has_terms = problem.rule.computes_terms || problem.rule.has_biases();
  launch_attention(kernel, grid, {Engine::most_registers(has_terms ? Variant::general : Variant::computed)}, problem,
                   work, typename Engine::Sources(work));
}

/// Launches whichever of these variants the work names.
template <class Engine, Variant... kVariants>
static void launch_tiles(const AttentionProblem& problem, const TileLaunch& work) {
  const auto run = [&]<Variant kVariant>() {
    if constexpr (is_compiled(kVariant)) launch_tile_kernel<Engine>(tile_kernel<Engine, kVariant>, problem, work);
  };
  ((work.variant == kVariants ? run.template operator()<kVariants>() : void()), ...);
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
static void launch_pass(TilePass pass, const AttentionProblem& problem, const TileLaunch& work) {
  with_pass(pass, [&]<TilePass kPass>() {
    with_half_type(problem.dtype, [&]<class T>() {
      with_width(problem, [&]<int kWidth>() { launch_tiles<Engine<T, kWidth, kPass>, kVariants...>(problem, work); });
    });
  });
}

}  // namespace lacuna::detail::cuda
