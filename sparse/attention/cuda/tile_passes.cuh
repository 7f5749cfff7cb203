#pragma once

#include <numbers>

#include "lacuna/sparse/attention/cuda/tile_biases.cuh"

// The maths of the passes, over any engine.

namespace lacuna::detail::cuda {

/// The softmax of a thread's two rows, a tile at a time. Scores are taken relative to the largest one so far, and when
/// that changes, what has been summed is rescaled. To make this rare, it may lag until the weights would pass 2^8.
struct OnlineSoftmax {
  template <class Scores, class Result>
  __device__ void exponentiate(Scores& scores, Result& out) {
    constexpr float kMostLag = 8, kLargestFusedShift = 1024;
    float largest[2] = {tops[0], tops[1]};
    scores.for_each([&](float x, int half, int, int) { largest[half] = fmaxf(largest[half], x); });
    if (__any_sync(kWholeWarp, fmaxf(largest[0] - tops[0], largest[1] - tops[1]) * to_log2 > kMostLag)) {
      float kept[2];
      for (int half = 0; half < 2; ++half) {
        const float top = across_lanes(largest[half], Larger(), 4);
        kept[half] = fast_exp2((tops[half] - finite(top)) * to_log2);
        totals[half] *= kept[half];
        tops[half] = top;
        shifts[half] = finite(top) * to_log2;
      }
      out.for_each([&](float& value, int half, int, int) { value *= kept[half]; });
      subtracts_first = __any_sync(kWholeWarp, fmaxf(fabsf(shifts[0]), fabsf(shifts[1])) > kLargestFusedShift);
      if (subtracts_first) shifts[0] = shifts[1] = 0;
    }
    // Scaling and shifting in one instruction rounds the shift, which a score like -1e9 would not survive.
    if (subtracts_first) scores.for_each([&](float& x, int half, int, int) { x -= finite(tops[half]); });
    scores.for_each(
        [&](float& x, int half, int, int) { totals[half] += x = fast_exp2(fmaf(x, to_log2, -shifts[half])); });
  }

  /// Saves one row's statistics, and returns 1 / its sum.
  __device__ float finish(const AttentionProblem& p, const Head& head, int64_t row, int half) const {
    const float total = across_lanes(totals[half], Plus(), 4), inverse = total == 0 ? 0 : 1 / total;
    if (threadIdx.x % 4 == 0 && row < p.q.rows)
      static_cast<float2*>(p.statistics)[head.flat * p.q.rows + row] = {finite(tops[half]), inverse};
    return inverse;
  }

  __device__ static float finite(float top) { return top == -kInfinity<float> ? 0 : top; }

  float to_log2;
  float tops[2] = {-kInfinity<float>, -kInfinity<float>};
  float shifts[2] = {};
  float totals[2] = {};  ///< Of this thread's columns.
  bool subtracts_first = false;
};

/// The kTeam threads that share a query each take a part of its delta. There are no branches, so that the loads for
/// several queries can overlap.
template <class T, int kWidth, int kTeam = 4>
__device__ QueryRecord find_record(const AttentionProblem& p, const Head& head, int64_t wanted_row) {
  constexpr int kPack = 8;
  const int64_t row = min(wanted_row, p.q.rows - 1), number = head.flat * p.q.rows + row;
  const float2 saved = __ldg(static_cast<const float2*>(p.statistics) + number);
  const T *out = p.out.row<T>(head, row), *out_grad = p.out_grad.row<T>(head, row);
  float delta = 0;
#pragma unroll
  for (int start = 0; start < kWidth; start += kTeam * kPack) {
    const int column = start + threadIdx.x % kTeam * kPack, read = column < p.v.width ? column : 0;
    const auto a = load_pack<kPack>(out + read), b = load_pack<kPack>(out_grad + read);
    float part = 0;
    for (int i = 0; i < kPack; ++i) part += a[i] * b[i];
    delta += column == read ? part : 0;
  }
  delta = across_lanes(delta, Plus(), kTeam);
  const bool exists = row == wanted_row;
  return {exists ? saved.x : 0, exists ? -__log2f(saved.y) : kInfinity<float>, exists ? delta : 0,
          p.dropout.drops_any() ? p.dropout.row_key(number) : 0};
}

/// Those of a thread's two rows.
__device__ inline void write_records(const TileLaunch& launch, const Head& head, int64_t first_row,
                                     const QueryRecord (&records)[2]) {
  for (int half = 0; half < 2; ++half) {
    const int64_t row = first_row + 8 * half;
    if (threadIdx.x % 4 == 0 && row < launch.padded_queries)
      launch.records[head.flat * launch.padded_queries + row] = records[half];
  }
}

template <class Engine, Extras kExtras>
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
        biases_(problem, launch, band_),
        scale_(static_cast<float>(problem.scale)),
        to_log2_(std::numbers::log2e_v<float> * (kIsPlain ? scale_ : 1)),
        drops_(kExtras == Extras::any && problem.dropout.drops_any()),
        dropout_scale_(static_cast<float>(problem.dropout.scale)) {}

  __device__ void forward() {
    Result out{};
    OnlineSoftmax softmax{to_log2_};
    const std::uint32_t keys[2] = {dropout_key(0), dropout_key(1)};
    for_tiles([&](Scores& scores, Scores& /*slopes*/, int left, const TileMask<kTile>& mask) {
      engine_.wait(scores);
      adjust(scores, left, mask);
      softmax.exponentiate(scores, out);
      if (drops_)
        scores.for_each([&](float& x, int half, int offset, int) {
          x = p_.dropout.keeps(keys[half], left + Scores::first_column() + offset) ? x : 0;
        });
      engine_.add_product(out, Rounded<T, kTile>(scores), 1);
      engine_.wait(out);
    });

    float factors[2];
    for (int half = 0; half < 2; ++half)
      factors[half] = dropout_scale_ * softmax.finish(p_, band_.head, band_.row(half), half);
    store_rows<T>(p_.out, band_.head, band_.row(0), out, factors);
  }

  __device__ void differentiate_queries() {
    const auto record_of = [&](int half) { return find_record<T, Engine::kWidth>(p_, band_.head, band_.row(half)); };
    const QueryRecord records[2] = {record_of(0), record_of(1)};
    write_records(launch_, band_.head, band_.row(0), records);
    Result q_grad{};
    for_tiles([&](Scores& scores, Scores& slopes, int left, const TileMask<kTile>& mask) {
      differentiate_tile(
          scores, slopes, left, mask, [&](int half, int) -> auto& { return records[half]; },
          [&](int, int offset) { return left + Scores::first_column() + offset; });
      engine_.add_product(q_grad, Rounded<T, kTile>(slopes), 0);
      engine_.wait(q_grad);
    });
    store_rows<T>(p_.q_grad, band_.head, band_.row(0), q_grad, {scale_, scale_});
  }

  /// Here a tile of scores is [keys, queries].
  __device__ void differentiate_keys() {
    Result k_grad{}, v_grad{};
    for_tiles([&](Scores& scores, Scores& slopes, int left, const TileMask<kTile>& mask) {
      const QueryRecord* records = engine_.records() + Scores::first_column();
      differentiate_tile(
          scores, slopes, left, mask, [&](int, int offset) -> auto& { return records[offset]; },
          [&](int half, int) { return band_.row(half); });

      const Rounded<T, kTile> weights(scores), score_grads(slopes);
      // In the other order ptxas runs out of registers, and then makes each product wait for the one before.
      engine_.add_product(k_grad, score_grads, 0);
      engine_.add_product(v_grad, weights, 1);
      if constexpr (Engine::kPass == TilePass::keys_and_queries) engine_.share(score_grads);
      if constexpr (!kIsPlain) biases_.add_to_gradients(slopes, left, mask);
      engine_.wait(v_grad, k_grad);
    });
    store_rows<T>(p_.v_grad, band_.head, band_.row(0), v_grad, {dropout_scale_, dropout_scale_});
    store_rows<T>(p_.k_grad, band_.head, band_.row(0), k_grad, {scale_, scale_});
  }

 private:
  static constexpr bool kIsPlain = kExtras == Extras::none, kOwnsKeys = owns_keys(Engine::kPass);
  using Biases = std::conditional_t<kExtras == Extras::staged, FetchedBiases<T, kTile, kOwnsKeys>,
                                    DirectBiases<T, kTile, kOwnsKeys>>;

  /// For each of this group's tiles, starts the products of the own matrices with the streamed ones, and calls
  /// body(first product, second product, the tile's first column, mask).
  template <class Body>
  __device__ void for_tiles(const Body& body) {
    if (band_.count == 0) return;
    int next_number = band_.mask_number(0);
    next_left_ = band_.left(0);
    biases_.fetch(next_left_);
    for (int step = 0; step < band_.count; ++step) {
      const int number = next_number, left = next_left_, next = min(step + 1, band_.count - 1);
      next_number = band_.mask_number(next);
      if constexpr (!kIsPlain) next_left_ = band_.left(next);
      engine_.acquire(step);
      if (number == kAbsentTile) {
        engine_.skip(step);
        biases_.fetch(next_left_);
        continue;
      }
      const TileMask<kTile> mask(launch_.lists, band_, number);
      Scores scores, slopes;
      engine_.multiply_own(scores, 0);
      if constexpr (Engine::kPass != TilePass::forward) engine_.multiply_own(slopes, 1);
      engine_.refill(step);
      body(scores, slopes, left, mask);
    }
  }

  /// With extras, scores are scaled and biased here. Without, the scale is folded into the exponential.
  __device__ void adjust(Scores& scores, int left, const TileMask<kTile>& mask) {
    if constexpr (!kIsPlain) biases_.scale_and_add(scores, scale_, left, mask);
    biases_.fetch(next_left_);
    if (!mask.is_full)
      scores.for_each([&](float& x, int half, int offset, int) { x = mask.has(half, offset) ? x : -kInfinity<float>; });
  }

  /// Finds the weights (short of dropout's scale) and the scores' gradient. The exponentials overlap the second
  /// product.
  template <class RecordOf, class KeyOf>
  __device__ void differentiate_tile(Scores& weights, Scores& slopes, int left, const TileMask<kTile>& mask,
                                     const RecordOf& record_of, const KeyOf& key_of) {
    engine_.template wait<1>(weights);
    adjust(weights, left, mask);
    weights.for_each([&](float& x, int half, int offset, int) { x = record_of(half, offset).weight(x, to_log2_); });
    engine_.wait(slopes, weights);
    if (!drops_)
      return slopes.for_each(
          [&](float& x, int half, int offset, int i) { x = weights[i] * (x - record_of(half, offset).delta); });
    slopes.for_each([&](float& x, int half, int offset, int i) {
      const QueryRecord& record = record_of(half, offset);
      const bool keeps = p_.dropout.keeps(record.dropout_key, key_of(half, offset));
      x = weights[i] * ((keeps ? x * dropout_scale_ : 0) - record.delta);
      weights[i] = keeps ? weights[i] : 0;
    });
  }

  __device__ int64_t query_number(int half) const { return band_.head.flat * p_.q.rows + band_.row(half); }
  __device__ std::uint32_t dropout_key(int half) const { return drops_ ? p_.dropout.row_key(query_number(half)) : 0; }

  const AttentionProblem& p_;
  const TileLaunch& launch_;
  const Band<kTile> band_;
  Engine engine_;
  Biases biases_;
  const float scale_, to_log2_;
  const bool drops_;
  const float dropout_scale_;
  int next_left_;
};

template <class Engine, Extras kExtras>
__global__ void __maxnreg__(Engine::most_registers(kExtras))
    tile_kernel(const __grid_constant__ AttentionProblem problem, const __grid_constant__ TileLaunch launch,
                const __grid_constant__ typename Engine::Sources sources) {
  TileWorker<Engine, kExtras> worker(problem, launch, sources);
  if constexpr (Engine::kPass == TilePass::forward) worker.forward();
  if constexpr (Engine::kPass == TilePass::queries) worker.differentiate_queries();
  if constexpr (Engine::kPass == TilePass::keys) worker.differentiate_keys();
}

/// Picks among the instances {f16, bf16} x {32, 64, 128} x Extras of one pass. Narrower rows are padded.
template <template <class, int, TilePass> class Engine, TilePass kPass>
void launch_instance(const AttentionProblem& problem, const TileLaunch& work) {
  const auto with_engine = [&]<class Chosen>() {
    auto kernel = problem.has_extras() ? tile_kernel<Chosen, Extras::any> : tile_kernel<Chosen, Extras::none>;
    if constexpr (Chosen::kStagesBiases) {
      if (work.staged.keys != nullptr) kernel = tile_kernel<Chosen, Extras::staged>;
    }
    const Grid grid(work.heads * work.lists.bands, work.lists.groups * Chosen::kTile * 2, Chosen::shared_bytes(work));
    launch(kernel, grid, problem, work, typename Chosen::Sources(work));
  };
  const auto with_element = [&]<class T>() {
    const int64_t width = std::max(problem.q.width, problem.v.width);
    if (width <= 32) return with_engine.template operator()<Engine<T, 32, kPass>>();
    if (width <= 64) return with_engine.template operator()<Engine<T, 64, kPass>>();
    with_engine.template operator()<Engine<T, 128, kPass>>();
  };
  if (problem.dtype == DType::f16)
    with_element.template operator()<__half>();
  else
    with_element.template operator()<__nv_bfloat16>();
}

template <template <class, int, TilePass> class Engine>
void launch_pass(TilePass pass, const AttentionProblem& problem, const TileLaunch& work) {
  if (pass == TilePass::forward) return launch_instance<Engine, TilePass::forward>(problem, work);
  if (pass == TilePass::queries) return launch_instance<Engine, TilePass::queries>(problem, work);
  launch_instance<Engine, TilePass::keys>(problem, work);
}

}  // namespace lacuna::detail::cuda
