#pragma once

#include <numbers>

#include "lacuna/sparse/cuda/tile_parts.cuh"

// The maths of the three passes, over any engine. "Extras" are a bias, dropout, or a scale that is not positive.

namespace lacuna::detail::cuda {

__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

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

  __device__ static float finite(float top) { return top == -kInfinity<float> ? 0 : top; }

  float to_log2;
  float tops[2] = {-kInfinity<float>, -kInfinity<float>};
  float shifts[2] = {};
  float totals[2] = {};  ///< Of this thread's columns.
  bool subtracts_first = false;
};

template <class Engine, bool kExtras>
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
        scale_(static_cast<float>(problem.scale)),
        to_log2_(std::numbers::log2e_v<float> * (kExtras ? 1 : scale_)),
        drops_(kExtras && problem.dropout.drops_any()),
        dropout_scale_(static_cast<float>(problem.dropout.scale)) {
    if (kExtras) bias_start_ = problem.bias.start(band_.head);
    if (kExtras) key_bias_start_ = problem.key_bias.start(band_.head);
  }

  __device__ void forward() {
    Result out{};
    OnlineSoftmax softmax{to_log2_};
    const std::uint32_t keys[2] = {dropout_key(0), dropout_key(1)};
    for_tiles([&](Scores& scores, Scores& /*slopes*/, int left, const TileMask<kTile>& mask) {
      engine_.wait(scores);
      adjust(scores, left, mask);
      softmax.exponentiate(scores, out);
      if (drops_)
        scores.for_each(
            [&](float& x, int half, int offset, int) { x = p_.dropout.keeps(keys[half], left + offset) ? x : 0; });
      engine_.add_product(out, Rounded<T, kTile>(scores), 1);
      engine_.wait(out);
    });

    float factors[2];
    for (int half = 0; half < 2; ++half) {
      const float total = across_lanes(softmax.totals[half], Plus(), 4);
      factors[half] = total == 0 ? 0 : dropout_scale_ / total;
      if (threadIdx.x % 4 != 0 || band_.row(half) >= p_.q.rows) continue;
      *statistics(half) = total == 0 ? float2{0, 0} : float2{softmax.tops[half], __log2f(total)};
    }
    store_rows<T>(p_.out, band_, out, factors);
  }

  __device__ void differentiate_queries() {
    const QueryRecord records[2] = {write_record(0), write_record(1)};
    Result q_grad{};
    for_tiles([&](Scores& scores, Scores& slopes, int left, const TileMask<kTile>& mask) {
      differentiate_tile(
          scores, slopes, left, mask, [&](int half, int) -> auto& { return records[half]; },
          [&](int, int offset) { return left + offset; });
      engine_.add_product(q_grad, Rounded<T, kTile>(slopes), 0);
      engine_.wait(q_grad);
    });
    store_rows<T>(p_.q_grad, band_, q_grad, {scale_, scale_});
  }

  /// Here a tile of scores is [keys, queries].
  __device__ void differentiate_keys() {
    Result k_grad{}, v_grad{};
    for_tiles([&](Scores& scores, Scores& slopes, int left, const TileMask<kTile>& mask) {
      const QueryRecord* records = engine_.records() + Scores::first_column();
      differentiate_tile(
          scores, slopes, left, mask, [&](int, int offset) -> auto& { return records[offset]; },
          [&](int half, int) { return band_.row(half); });
      if constexpr (kExtras) add_to_bias_gradients(slopes, left, mask);
      const Rounded<T, kTile> weights(scores), score_grads(slopes);
      engine_.add_product(v_grad, weights, 1);
      engine_.add_product(k_grad, score_grads, 0);
      engine_.wait(v_grad, k_grad);
    });
    store_rows<T>(p_.v_grad, band_, v_grad, {dropout_scale_, dropout_scale_});
    store_rows<T>(p_.k_grad, band_, k_grad, {scale_, scale_});
  }

 private:
  static constexpr bool kOwnsKeys = Engine::kPass == TilePass::keys;

  /// For each of this group's tiles, starts the products of the own matrices with the streamed ones, and calls
  /// body(first product, second product, the thread's first column, mask).
  template <class Body>
  __device__ void for_tiles(const Body& body) {
    int next_number = band_.count > 0 ? band_.mask_number(0) : 0;
    for (int step = 0; step < band_.count; ++step) {
      const int number = next_number, left = kExtras ? band_.left(step) + Scores::first_column() : 0;
      next_number = band_.mask_number(min(step + 1, band_.count - 1));
      engine_.acquire(step);
      if (number == kAbsentTile) {
        engine_.refill(step);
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

  /// Calls body(x, offset) for each element in the pattern, with its offset in a bias's matrix.
  template <class Body>
  __device__ void for_biased(Scores& scores, const Bias& bias, int left, const TileMask<kTile>& mask,
                             const Body& body) const {
    const int64_t own_stride = kOwnsKeys ? bias.column_stride : bias.row_stride,
                  stride = kOwnsKeys ? bias.row_stride : bias.column_stride;
    const int64_t first = band_.row(0) * own_stride + left * stride;
    scores.for_each([&](float& x, int half, int offset, int) {
      if (mask.has(half, offset)) body(x, first + 8 * half * own_stride + offset * stride);
    });
  }

  __device__ void add_bias(Scores& scores, const Bias& bias, int64_t start, int left,
                           const TileMask<kTile>& mask) const {
    const auto add = [&](const auto* data) {
      for_biased(scores, bias, left, mask, [&](float& x, int64_t at) { x += static_cast<float>(data[at]); });
    };
    if (bias.data == nullptr) return;
    if (bias.dtype == DType::f32)
      add(static_cast<const float*>(bias.data) + start);
    else
      add(static_cast<const T*>(bias.data) + start);
  }

  /// With extras, scores are scaled and biased here. Without, the scale is folded into the exponential.
  __device__ void adjust(Scores& scores, int left, const TileMask<kTile>& mask) const {
    if constexpr (kExtras) {
      // Every pass must find the same bits, so this product is kept from fusing with a sum.
      scores.for_each([&](float& x, int, int, int) { x = __fmul_rn(x, scale_); });
      add_bias(scores, p_.bias, bias_start_, left, mask);
      add_bias(scores, p_.key_bias, key_bias_start_, left, mask);
    }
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
    weights.for_each([&](float& x, int half, int offset, int) {
      const QueryRecord& record = record_of(half, offset);
      x = fast_exp2(fmaf(x - record.top, to_log2_, -record.log2_total));
    });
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

  __device__ void add_to_bias_gradients(Scores& score_grads, int left, const TileMask<kTile>& mask) const {
    if (p_.bias.grad != nullptr && p_.bias.row_stride != 0) {
      float* gradient = static_cast<float*>(p_.bias.grad) + bias_start_;
      for_biased(score_grads, p_.bias, left, mask, [&](float x, int64_t at) { atomicAdd(gradient + at, x); });
    }
    if (!p_.queries_share_a_gradient()) return;
    float sums[2] = {};
    score_grads.for_each([&](float x, int half, int, int) { sums[half] += x; });
    for (int half = 0; half < 2; ++half) {
      const float total = across_lanes(sums[half], Plus(), 4);
      if (threadIdx.x % 4 != 0 || band_.row(half) >= p_.k.rows) continue;
      if (p_.bias.is_learned_by_key())
        atomicAdd(static_cast<float*>(p_.bias.grad) + bias_start_ + band_.row(half), total);
      if (p_.key_bias.is_learned_by_key())
        atomicAdd(static_cast<float*>(p_.key_bias.grad) + key_bias_start_ + band_.row(half), total);
    }
  }

  __device__ int64_t query_number(int half) const { return band_.head.flat * p_.q.rows + band_.row(half); }
  __device__ std::uint32_t dropout_key(int half) const { return drops_ ? p_.dropout.row_key(query_number(half)) : 0; }
  /// The maximum, and log2 of the sum.
  __device__ float2* statistics(int half) const { return static_cast<float2*>(p_.statistics) + query_number(half); }

  /// The four threads that share a row each take a quarter of its delta.
  __device__ QueryRecord write_record(int half) const {
    constexpr int kPack = 8;
    const int64_t row = band_.row(half);
    float delta = 0;
    float2 saved{0, 0};
    if (row < p_.q.rows) {
      saved = *statistics(half);
      const T *out = p_.out.row<T>(band_.head, row), *out_grad = p_.out_grad.row<T>(band_.head, row);
#pragma unroll
      for (int start = 0; start < Engine::kWidth; start += 4 * kPack) {
        const int column = start + threadIdx.x % 4 * kPack;
        if (column >= p_.v.width) continue;
        const auto a = load_pack<kPack>(out + column), b = load_pack<kPack>(out_grad + column);
        for (int i = 0; i < kPack; ++i) delta += a[i] * b[i];
      }
    }
    const QueryRecord record{saved.x, saved.y, across_lanes(delta, Plus(), 4), dropout_key(half)};
    if (threadIdx.x % 4 == 0 && row < launch_.padded_queries)
      launch_.records[band_.head.flat * launch_.padded_queries + row] = record;
    return record;
  }

  const AttentionProblem& p_;
  const TileLaunch& launch_;
  const Band<kTile> band_;
  Engine engine_;
  const float scale_, to_log2_;
  const bool drops_;
  const float dropout_scale_;
  int64_t bias_start_ = 0, key_bias_start_ = 0;
};

template <class Engine, bool kExtras>
__global__ void __maxnreg__(Engine::most_registers(kExtras))
    tile_kernel(const __grid_constant__ AttentionProblem problem, const __grid_constant__ TileLaunch launch,
                const __grid_constant__ typename Engine::Sources sources) {
  TileWorker<Engine, kExtras> worker(problem, launch, sources);
  if constexpr (Engine::kPass == TilePass::forward) worker.forward();
  if constexpr (Engine::kPass == TilePass::queries) worker.differentiate_queries();
  if constexpr (Engine::kPass == TilePass::keys) worker.differentiate_keys();
}

/// Picks among the instances {f16, bf16} x {32, 64, 128} x {plain, extras} of one pass. Narrower rows are padded.
template <template <class, int, TilePass> class Engine, TilePass kPass>
void launch_instance(const AttentionProblem& problem, const TileLaunch& work) {
  const auto with_engine = [&]<class Chosen>() {
    const bool extras = problem.bias.data != nullptr || problem.key_bias.data != nullptr ||
                        problem.dropout.drops_any() ||
                        !(static_cast<float>(problem.scale) >= std::numeric_limits<float>::min());
    const Grid grid(work.heads * work.lists.bands, work.lists.groups * Chosen::kTile * 2,
                    Chosen::shared_bytes(work.lists.groups));
    launch(extras ? tile_kernel<Chosen, true> : tile_kernel<Chosen, false>, grid, problem, work,
           typename Chosen::Sources(work));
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
