// Attention tile by tile, in float32. A band's queries lie across the vector lanes, and a tile of scores is
// [keys, queries]. The softmax then needs no sums across lanes, and k and v are read where they are.

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "lacuna/sparse/attention/cpu/tiled_bias.h"
#include "lacuna/sparse/attention/problem.h"
#include "lacuna/tensor/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lacuna/sparse/attention/cpu/tiles.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// These must follow the header above.
#include "lacuna/ops/cpu/dropout_lanes.h"
#include "lacuna/sparse/products/cpu/small_matrices.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

using Floats = Vec<float>;
using Product = SmallProduct<float>;
constexpr int64_t kLargestTile = 64;

HWY_INLINE Floats load(const float* from) { return hn::Load(Tag<float>(), from); }
HWY_INLINE void store(float* to, Floats values) { hn::Store(values, Tag<float>(), to); }

/// One head's row of tiles.
class Band {
 public:
  static int64_t scratch_size(const AttentionProblem& problem, int tile) {
    return tile * (3 * (problem.q.width + problem.v.width) + 3 * int64_t{tile});
  }

  Band(const AttentionProblem& problem, const TilePlan& plan, const cpu::TiledBias& tiled_bias, int tile,
       int64_t flat_head, int64_t band, float* scratch)
      : p_(problem),
        masks_(plan.by_column.masks),
        head_(problem.head(flat_head)),
        tile_(tile),
        top_(band * tile),
        queries_(std::min<int64_t>(tile, problem.q.rows - top_)),
        width_(problem.q.width),
        value_width_(problem.v.width),
        bias_start_(problem.bias.start(head_)),
        key_bias_start_(problem.key_bias.start(head_)),
        tiled_bias_(tiled_bias.values(head_, band)),
        tiled_bias_grad_(tiled_bias.gradient(head_, band)),
        statistics_(static_cast<float*>(problem.statistics) + 2 * (flat_head * problem.q.rows + top_)) {
    const int64_t* offsets = plan.by_row.offsets + problem.pattern_matrix(flat_head) * plan.by_row.bands + band;
    steps_ = {plan.by_row.steps + 2 * offsets[0], plan.by_row.steps + 2 * offsets[1]};
    const auto take = [&](int64_t rows) { return std::exchange(scratch, scratch + rows * tile); };
    for (float** matrix : {&q_, &q_across_, &q_grad_across_}) *matrix = take(width_);
    for (float** matrix : {&out_, &out_across_, &out_grad_across_}) *matrix = take(value_width_);
    for (float** matrix : {&scores_, &slopes_, &biases_}) *matrix = take(tile);
    for (int64_t i = 0; i < queries_ && p_.dropout.drops_any(); ++i)
      row_keys_[i] = p_.dropout.row_key(flat_head * p_.q.rows + top_ + i);
  }

  void forward() {
    load_across(p_.q, q_, q_across_);
    std::fill_n(out_across_, value_width_ * tile_, 0);
    tops_.fill(-kInfinity<float>);
    for (std::size_t step = 0; step < steps_.size(); step += 2) {
      find_scores(step);
      for (int64_t i = 0; i < tile_; i += kLanes<float>) {
        if (step + 2 == steps_.size()) prefetch_next_band(i, {&p_.q, &p_.k, &p_.v, &p_.out});
        update_softmax(i);
      }
      Product{out_across_, tile_, p_.v.row<float>(head_, left_), 1, p_.v.row_stride, scores_, tile_, value_width_,
              keys_,       tile_}
          .add();
    }
    transpose_matrix(out_, out_across_, tile_, value_width_, tile_);
    for (int64_t i = 0; i < queries_; ++i) {
      statistics_[2 * i] = tops_[i] == -kInfinity<float> ? 0 : tops_[i];
      const float inverse = statistics_[2 * i + 1] = totals_[i] == 0 ? 0 : 1 / totals_[i];
      float* row = p_.out.row<float>(head_, top_ + i);
      for_spans<float>(value_width_, [&](auto span) HWY_ATTR {
        span.store(row, span.load(out_ + i * value_width_) * splat(inverse));
      });
    }
  }

  /// Adds to the gradients, for the tiles whose column leaves this remainder.
  void backward(int64_t remainder, int64_t modulus) {
    bool started = false;
    for (std::size_t step = 0; step < steps_.size(); step += 2) {
      if (modulus > 1 && steps_[step] % modulus != remainder) continue;
      if (!std::exchange(started, true)) start_backward();
      find_scores(step);
      Product{slopes_,      tile_, p_.v.row<float>(head_, left_), p_.v.row_stride, 1, out_grad_across_, tile_, keys_,
              value_width_, tile_}
          .assign();
      for (int64_t i = 0; i < tile_; i += kLanes<float>) {
        if (step + 2 == steps_.size())
          prefetch_next_band(i, {&p_.q, &p_.k, &p_.v, &p_.out, &p_.out_grad, &p_.q_grad, &p_.k_grad, &p_.v_grad});
        differentiate_softmax(i);
      }
      if (p_.bias.grad != nullptr) add_to_bias_gradient();
      if (p_.key_bias.grad != nullptr) add_to_key_bias_gradient();
      Product{p_.v_grad.row<float>(head_, left_),
              p_.v_grad.row_stride,
              scores_,
              tile_,
              1,
              out_,
              value_width_,
              keys_,
              queries_,
              value_width_}
          .add();
      Product{p_.k_grad.row<float>(head_, left_),
              p_.k_grad.row_stride,
              slopes_,
              tile_,
              1,
              q_,
              width_,
              keys_,
              queries_,
              width_}
          .add();
      Product{q_grad_across_, tile_, p_.k.row<float>(head_, left_), 1, p_.k.row_stride, slopes_, tile_, width_,
              keys_,          tile_}
          .add();
    }
    if (!started) return;
    transpose_matrix(q_, q_grad_across_, tile_, width_, tile_);
    for (int64_t i = 0; i < queries_; ++i) {
      float* row = p_.q_grad.row<float>(head_, top_ + i);
      for_spans<float>(width_, [&](auto span) HWY_ATTR {
        span.store(row, hn::MulAdd(span.load(q_ + i * width_), scale(), span.load(row)));
      });
    }
  }

 private:
  HWY_INLINE Floats scale() const { return splat(static_cast<float>(p_.scale)); }

  /// Starts a few of the next band's rows on their way to the L2 cache. Its new keys are mostly those on the diagonal.
  HWY_INLINE void prefetch_next_band(int64_t i, std::initializer_list<const Heads*> arrays) const {
    constexpr int64_t kLine = 64 / sizeof(float);
    const bool is_last = top_ + tile_ >= p_.q.rows;
    const Head head = is_last ? p_.head(std::min(head_.flat + 1, p_.head_count - 1)) : head_;
    const int64_t first = (is_last ? 0 : top_ + tile_) + i;
    for (const Heads* array : arrays) {
      for (int64_t row = first; row < std::min(first + kLanes<float>, array->rows); ++row) {
        for (int64_t at = 0; at < array->width; at += kLine)
          __builtin_prefetch(array->row<float>(head, row) + at, 0, 2);
      }
    }
  }

  /// Copies the band's rows, padded with zeros, and their transpose.
  void load_across(const Heads& from, float* rows, float* across) const {
    for (int64_t i = 0; i < queries_; ++i) {
      const float* row = from.row<float>(head_, top_ + i);
      for (int64_t at = 0; at < from.width; at += kLanes<float>)
        store(rows + i * from.width + at, hn::LoadU(Tag<float>(), row + at));
    }
    std::fill(rows + queries_ * from.width, rows + tile_ * from.width, 0);
    transpose_matrix(across, rows, from.width, tile_, from.width);
  }

  void start_backward() {
    load_across(p_.q, q_, q_across_);
    for (int64_t at = 0; at < tile_ * width_; at += kLanes<float>) store(q_ + at, load(q_ + at) * scale());
    load_across(p_.out_grad, out_, out_grad_across_);
    std::fill_n(q_grad_across_, width_ * tile_, 0);
    for (int64_t i = 0; i < queries_; ++i) {
      const float* out = p_.out.row<float>(head_, top_ + i);
      Floats delta = splat(0.0F);
      for_spans<float>(value_width_, [&](auto span) HWY_ATTR {
        delta = hn::MulAdd(span.load(out), span.load(out_ + i * value_width_), delta);
      });
      deltas_[i] = sum_lanes(delta);
      tops_[i] = statistics_[2 * i];
      totals_[i] = statistics_[2 * i + 1];
    }
  }

  void find_scores(std::size_t step) {
    left_ = steps_[step] * tile_;
    keys_ = std::min(tile_, p_.k.rows - left_);
    mask_ = steps_[step + 1] == kFullTile ? nullptr : masks_ + steps_[step + 1] * tile_;
    Product{scores_, tile_, p_.k.row<float>(head_, left_), p_.k.row_stride, 1, q_across_, tile_, keys_, width_, tile_}
        .assign();
    if (p_.bias.data != nullptr && tiled_bias_ == nullptr) load_bias();
    for (int64_t key = 0; key < keys_ && p_.key_bias.data != nullptr; ++key)
      key_biases_[key] =
          static_cast<const float*>(p_.key_bias.data)[key_bias_start_ + (left_ + key) * p_.key_bias.column_stride];
  }

  void load_bias() {
    if (queries_ == tile_ && keys_ == tile_ && p_.bias.column_stride != 0)
      return transpose_matrix(biases_, static_cast<const float*>(p_.bias.data) + bias_start_ + bias_offset(0),
                              p_.bias.row_stride, tile_, tile_);
    for (int64_t i = 0; i < queries_; ++i) {
      const float* row = static_cast<const float*>(p_.bias.data) + bias_start_ + bias_offset(i);
      if (p_.bias.column_stride == 0)
        std::fill_n(slopes_ + i * tile_, keys_, *row);
      else
        std::copy_n(row, keys_, slopes_ + i * tile_);
    }
    transpose_matrix(biases_, slopes_, tile_, tile_, tile_);
  }

  int64_t bias_offset(int64_t query) const {
    return (top_ + query) * p_.bias.row_stride + left_ * p_.bias.column_stride;
  }

  /// Scaled, biased and masked. Both passes must find the same bits, hence a MulAdd even without a bias.
  struct Scores {
    const float *products, *biases, *key_biases;
    const std::uint64_t* mask;
    int64_t tile, first_query;
    Floats scale;

    HWY_INLINE Floats operator()(int64_t key) const {
      Floats bias = splat(key_biases[key]);
      if (biases != nullptr) bias += load(biases + key * tile);
      const Floats x = hn::MulAdd(load(products + key * tile), scale, bias);
      if (mask == nullptr) return x;
      const std::uint64_t bits = mask[key] >> first_query;
      return hn::IfThenElse(hn::LoadMaskBits(Tag<float>(), reinterpret_cast<const std::uint8_t*>(&bits)), x,
                            splat(-kInfinity<float>));
    }
  };

  HWY_INLINE Scores scores_of(int64_t i) const {
    const float* biases = tiled_bias_ == nullptr ? biases_ : tiled_bias_ + left_ * tile_;
    return {scores_ + i, p_.bias.data == nullptr ? nullptr : biases + i, key_biases_.data(), mask_, tile_, i, scale()};
  }

  HWY_INLINE Floats dropout_of(int64_t i, int64_t key) const {
    const WordTag<float> words;
    return dropout_factors<float>(p_.dropout, hn::Load(words, &row_keys_[i]),
                                  hn::Set(words, static_cast<std::uint32_t>(left_ + key)));
  }

  /// The online softmax, for one vector of queries: what was summed under the old maximum is rescaled to the new.
  void update_softmax(int64_t i) {
    const Scores scores = scores_of(i);
    const int64_t tile = tile_, keys = keys_, value_width = value_width_;
    const bool drops = p_.dropout.drops_any();
    float *column = scores_ + i, *out = out_across_ + i;
    const Floats previous = load(&tops_[i]);
    Floats top = previous, other_top = previous;
    for (int64_t key = 0; key < keys; ++key) {
      const Floats x = scores(key);
      store(column + key * tile, x);
      top = larger(top, x);
      std::swap(top, other_top);  // Two chains halve the wait for each maximum.
    }
    top = larger(top, other_top);
    const Floats shift = hn::IfThenZeroElse(top == splat(-kInfinity<float>), top);
    const Floats kept = exp_nonpositive(previous - shift);
    Floats total = splat(0.0F);
    for (int64_t key = 0; key < keys; ++key) {
      const Floats weight = exp_nonpositive(load(column + key * tile) - shift);
      total += weight;
      store(column + key * tile, drops ? weight * dropout_of(i, key) : weight);
    }
    store(&tops_[i], top);
    store(&totals_[i], hn::MulAdd(load(&totals_[i]), kept, total));
    if (hn::AllTrue(Tag<float>(), top == previous)) return;
    for (int64_t d = 0; d < value_width; ++d) store(out + d * tile, load(out + d * tile) * kept);
  }

  /// Turns the products into the weights, and the weights' gradient into the scores'.
  void differentiate_softmax(int64_t i) {
    const Scores scores = scores_of(i);
    const int64_t tile = tile_, keys = keys_;
    const bool drops = p_.dropout.drops_any();
    float *weights = scores_ + i, *slopes = slopes_ + i;
    const Floats top = load(&tops_[i]), inverse = load(&totals_[i]), delta = load(&deltas_[i]);
    for (int64_t key = 0; key < keys; ++key) {
      const Floats probability = exp_nonpositive(scores(key) - top) * inverse;
      const Floats factor = drops ? dropout_of(i, key) : splat(1.0F);
      store(weights + key * tile, probability * factor);
      store(slopes + key * tile, probability * hn::MulSub(factor, load(slopes + key * tile), delta));
    }
  }

  void add_to_key_bias_gradient() const {
    float* gradient = p_.key_bias.grad_of<float>(head_) + left_;
    for (int64_t key = 0; key < keys_; ++key) {
      Floats total = splat(0.0F);
      for (int64_t i = 0; i < tile_; i += kLanes<float>) total += load(slopes_ + key * tile_ + i);
      gradient[key] += sum_lanes(total);
    }
  }

  void add_to_bias_gradient() const {
    if (tiled_bias_grad_ != nullptr) {
      return for_spans<float>(keys_ * tile_, [to = tiled_bias_grad_ + left_ * tile_, from = slopes_](auto span)
                                                 HWY_ATTR { span.store(to, span.load(to) + span.load(from)); });
    }
    transpose_matrix(biases_, slopes_, tile_, tile_, tile_);
    float* gradient = p_.bias.grad_of<float>(head_);
    for (int64_t i = 0; i < queries_; ++i) {
      float* row = gradient + bias_offset(i);
      for_spans<float>(keys_,
                       [&](auto span) HWY_ATTR { span.store(row, span.load(row) + span.load(biases_ + i * tile_)); });
    }
  }

  const AttentionProblem& p_;
  const std::uint64_t* masks_;
  Head head_;
  int64_t tile_, top_, queries_, width_, value_width_, bias_start_, key_bias_start_;
  const float* tiled_bias_;
  float* tiled_bias_grad_;
  float* statistics_;  // Each row's maximum, and 1 / sum.
  std::span<const std::int32_t> steps_;

  // The tile in hand.
  int64_t left_ = 0, keys_ = 0;
  const std::uint64_t* mask_ = nullptr;

  // Backward keeps q times the scale in q_, and out_grad in out_.
  float *q_ = nullptr, *q_across_ = nullptr, *q_grad_across_ = nullptr;
  float *out_ = nullptr, *out_across_ = nullptr, *out_grad_across_ = nullptr;
  float *scores_ = nullptr, *slopes_ = nullptr, *biases_ = nullptr;
  alignas(64) std::array<float, kLargestTile> tops_{}, totals_{}, deltas_{}, key_biases_{};
  alignas(64) std::array<std::uint32_t, kLargestTile> row_keys_{};
};

int threads_for_tiles(const AttentionProblem& problem, const TilePlan& plan, int tile) {
  return cpu::threads_for(problem.head_count * std::max(plan.by_row.bands, plan.by_row.offsets[plan.by_row.bands]),
                          tile * problem.q.width * 8);
}

void tile_forward(const AttentionProblem& problem, const TilePlan& plan, int tile) {
  const int threads = threads_for_tiles(problem, plan, tile);
  const int64_t bands = plan.by_row.bands, size = Band::scratch_size(problem, tile);
  const Tensor memory = zeros({threads, size});
  auto* scratch = memory.data<float>();
  const cpu::TiledBias bias(problem, plan, tile);
  // A task takes neighbouring bands, which mostly read the same keys. The last go first: they tend to be the longest.
  const int64_t count = problem.head_count * bands,
                per_task = std::clamp<int64_t>(count / (int64_t{16} * threads), 1, 16);
  cpu::parallel_tasks(ceil_div(count, per_task), threads, [&](int64_t task, int thread) {
    const int64_t end = count - task * per_task;
    for (int64_t at = std::max<int64_t>(0, end - per_task); at < end; ++at) {
      Band(problem, plan, bias, tile, at / bands, at % bands, scratch + thread * size).forward();
    }
  });
}

void clear(const Heads& gradient, int64_t head_count) {
  auto* data = static_cast<float*>(gradient.data);
  cpu::parallel_for(head_count * gradient.rows * gradient.width, 1,
                    [&](int64_t begin, int64_t end) { std::fill(data + begin, data + end, 0); });
}

/// A tile adds to the gradients of its queries and of its keys. Whole heads go to threads where there are enough.
/// Otherwise rows and columns of tiles are dealt into `parts` sets, and each round pairs the sets off differently, as
/// in a Latin square: no two threads ever write one row, and the order of the sums is fixed.
void tile_backward(const AttentionProblem& problem, const TilePlan& plan, int tile) {
  for (const Heads* gradient : {&problem.q_grad, &problem.k_grad, &problem.v_grad})
    clear(*gradient, problem.head_count);
  const int threads = threads_for_tiles(problem, plan, tile);
  const int64_t size = Band::scratch_size(problem, tile);
  const Tensor memory = zeros({threads, size});
  auto* scratch = memory.data<float>();
  const cpu::TiledBias bias(problem, plan, tile);
  const int64_t apart = ceil_div(problem.head_count, problem.heads_in_turn);
  const int64_t parts =
      apart >= int64_t{4} * threads ? 1 : std::min(plan.by_row.bands, threads / std::gcd<int64_t>(threads, apart));
  for (int64_t round = 0; round < parts; ++round) {
    cpu::parallel_tasks(apart * parts, threads, [&](int64_t task, int thread) {
      const int64_t part = task % parts, first = task / parts * problem.heads_in_turn;
      for (int64_t head = first; head < std::min(problem.head_count, first + problem.heads_in_turn); ++head) {
        for (int64_t band = part; band < plan.by_row.bands; band += parts) {
          Band(problem, plan, bias, tile, head, band, scratch + thread * size).backward((part + round) % parts, parts);
        }
      }
    });
  }
  bias.write_gradient();
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

HWY_EXPORT(tile_forward);
HWY_EXPORT(tile_backward);
constinit const TileAttentionKernels TileAttentionKernels::cpu{LACUNA_BEST_TARGET(tile_forward),
                                                               LACUNA_BEST_TARGET(tile_backward)};

}  // namespace lacuna::detail
#endif
