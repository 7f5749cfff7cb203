// Attention tile by tile, with float32 sums. A band's queries lie across the vector lanes, and a tile of scores is
// [keys, queries]. The softmax then needs no sums across lanes, and k and v are read where they are.

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <span>
#include <utility>

#include "lacuna/sparse/attention/cpu/function_runner.h"
#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/sparse/attention/cpu/tiles.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// These must follow the header above.
#include "lacuna/ops/cpu/dropout_lanes.h"
#include "lacuna/sparse/attention/cpu/long_sums.h"
#include "lacuna/sparse/attention/cpu/score_lanes.h"
#include "lacuna/sparse/attention/cpu/tile_products.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

using Floats = Vec<float>;
constexpr int64_t kLargestTile = 64;

HWY_INLINE Floats load(const float* from) { return hn::Load(Tag<float>(), from); }
HWY_INLINE void store(float* to, Floats values) { hn::Store(values, Tag<float>(), to); }
HWY_INLINE Floats finite_tops(Floats tops) { return hn::IfThenZeroElse(tops == splat(-kInfinity<float>), tops); }

/// The earlier parts of the keys' gradients, where a column of tiles is a long sum.
class LongColumns {
 public:
  LongColumns(const AttentionProblem& problem, const TilePlan& plan) : p_(problem), lists_(plan.by_column) {
    bool any = false;
    for (int64_t band = 0; band < problem.pattern_matrix.count() * lists_.bands; ++band) any = any || is_long(band);
    if (!any) return;
    earlier_ = Buffer::zeros({p_.head_count, p_.k.rows, p_.k.width + p_.v.width}, DType::f32, Device::cpu());
    visits_ = Buffer::zeros({p_.head_count, lists_.bands}, DType::i64, Device::cpu());
  }

  /// After a tile has added to a column's gradients.
  void visit(const Head& head, int64_t column) const {
    if (!earlier_.defined() || !is_long(p_.pattern_matrix(head.flat) * lists_.bands + column)) return;
    if (++elements<int64_t>(visits_)[head.flat * lists_.bands + column] * p_.route.tile % kStretch != 0) return;
    for (int64_t key = column * p_.route.tile; key < std::min((column + 1) * p_.route.tile, p_.k.rows); ++key)
      for_gradients(head, key,
                    [](float* earlier, float* recent, int64_t width) HWY_ATTR { carry(earlier, recent, width); });
  }

  void finish() const {
    if (!earlier_.defined()) return;
    cpu::parallel_for(p_.head_count * p_.k.rows, p_.k.width, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin; at < end; ++at)
        for_gradients(p_.head(at / p_.k.rows), at % p_.k.rows, add_earlier<float>);
    });
  }

 private:
  bool is_long(int64_t band) const { return (lists_.ends[band] - lists_.offsets[band]) * p_.route.tile > kLongSum; }

  template <class Body>
  void for_gradients(const Head& head, int64_t key, const Body& body) const {
    float* earlier = elements<float>(earlier_) + (head.flat * p_.k.rows + key) * (p_.k.width + p_.v.width);
    body(earlier, p_.k_grad.row<float>(head, key), p_.k.width);
    body(earlier + p_.k.width, p_.v_grad.row<float>(head, key), p_.v.width);
  }

  const AttentionProblem& p_;
  const TileLists& lists_;
  Buffer earlier_, visits_;
};

/// One head's row of tiles.
class Band {
 public:
  static Buffer scratch_for(const AttentionProblem& p, int threads) {
    const int64_t tile = p.route.tile;
    return Buffer::zeros({threads, tile * (5 * (p.q.width + p.v.width) + 5 * tile)}, DType::f32, Device::cpu());
  }

  Band(const AttentionProblem& problem, const TilePlan& plan, int64_t flat_head, int64_t band, float* scratch)
      : p_(problem),
        rule_(problem.rule),
        masks_(plan.by_column.masks),
        head_(problem.head(flat_head)),
        tile_(problem.route.tile),
        top_(band * tile_),
        queries_(std::min(tile_, problem.q.rows - top_)),
        width_(problem.q.width),
        value_width_(problem.v.width),
        bias_start_(rule_.bias.start(head_)),
        key_bias_start_(rule_.key_bias.start(head_)),
        mask_start_(rule_.mask.start(head_)),
        statistics_(problem.statistics_of<float>(head_) + top_),
        products_(problem, head_, std::exchange(scratch, scratch + (width_ + value_width_) * tile_)) {
    const int64_t* offsets = plan.by_row.offsets + problem.pattern_matrix(flat_head) * plan.by_row.bands + band;
    steps_ = {plan.by_row.steps + 2 * offsets[0], plan.by_row.steps + 2 * offsets[1]};
    is_long_ = (offsets[1] - offsets[0]) * tile_ > kLongSum;
    const auto take = [&](int64_t rows) { return std::exchange(scratch, scratch + rows * tile_); };
    for (float** matrix : {&q_, &q_across_, &q_grad_across_}) *matrix = take(width_);
    for (float** matrix : {&out_, &out_across_, &out_grad_across_}) *matrix = take(value_width_);
    for (float** matrix : {&scores_, &slopes_, &biases_, &product_grads_, &given_}) *matrix = take(tile_);
    earlier_ = take(width_ + value_width_);
    if (is_long_) std::fill(earlier_, scratch, 0);
    if (!rule_.computes_terms) product_grads_ = slopes_;
    for (int64_t i = 0; i < queries_ && p_.dropout.drops_any(); ++i)
      row_keys_[i] = p_.dropout.row_key(flat_head * p_.q.rows + top_ + i);
    if (rule_.score_function == nullptr) return;
    const auto side = static_cast<int>(tile_);
    function_ = FunctionRunner::make(p_, rule_.score_function, head_, {true, side, side}, kEveryDuty);
    for (int i = 0; i < side; ++i) query_list_[i] = static_cast<int32_t>(top_ + std::min<int64_t>(i, queries_ - 1));
    function_->take_columns(query_list_.data(), side);
  }

  void forward() {
    load_across(p_.q, q_, q_across_);
    std::fill_n(out_across_, value_width_ * tile_, 0);
    tops_.fill(-kInfinity<float>);
    earlier_tops_ = tops_;
    for (std::size_t step = 0; step < steps_.size(); step += 2) {
      if (!open_tile(step)) continue;
      find_products();
      for (int64_t i = 0; i < tile_; i += kLanes<float>) {
        if (step + 2 == steps_.size()) prefetch_next_band(i, {&p_.q, &p_.k, &p_.v}, {&p_.out});
        computes_in_softmax() ? update_softmax<true>(i) : update_softmax<false>(i);
      }
      products_.add_to_queries(out_across_, p_.v, left_, scores_, scores_);
      if (ends_stretch()) carry_softmax();
    }
    if (is_long_) {
      carry_softmax();
      add_earlier(earlier_, out_across_, value_width_ * tile_);
      add_earlier(earlier_ + value_width_ * tile_, totals_.data(), tile_);
    }
    transpose_matrix(out_, out_across_, tile_, value_width_, tile_);
    watch(p_, out_, queries_ * value_width_);
    for (int64_t i = 0; i < queries_; ++i) {
      const float factor = finish_row(rule_, head_, true, tops_[i], totals_[i], statistics_[i]);
      float* row = p_.out.row<float>(head_, top_ + i);
      for_spans<float>(value_width_, [&](auto span) HWY_ATTR {
        span.store(row, span.load(out_ + i * value_width_) * splat(factor));
      });
    }
  }

  /// Adds to the gradients, for the tiles whose column leaves this remainder.
  void backward(int64_t remainder, int64_t modulus, const LongColumns& long_columns) {
    bool started = p_.deltas != nullptr && remainder == 0;
    if (started) start_backward();
    for (std::size_t step = 0; step < steps_.size(); step += 2) {
      if ((modulus > 1 && steps_[step] % modulus != remainder) || !open_tile(step)) continue;
      if (!std::exchange(started, true)) start_backward();
      find_products();
      products_.find_tile(slopes_, p_.v, left_, out_grad_across_);
      for (int64_t i = 0; i < tile_; i += kLanes<float>) {
        if (step + 2 == steps_.size())
          prefetch_next_band(i, {&p_.q, &p_.k, &p_.v, &p_.out, &p_.out_grad}, {&p_.q_grad, &p_.k_grad, &p_.v_grad});
        computes_in_softmax() ? differentiate_softmax<true>(i) : differentiate_softmax<false>(i);
      }
      if (function_ != nullptr) differentiate_function();
      if (rule_.bias.grad != nullptr) add_to_bias_gradient();
      if (rule_.key_bias.grad != nullptr) add_to_key_bias_gradient();
      products_.add_to_keys(p_.v_grad, left_, scores_, out_, queries_);
      products_.add_to_queries(q_grad_across_, p_.k, left_, product_grads_, scores_);
      products_.add_to_keys(p_.k_grad, left_, product_grads_, q_, queries_);
      long_columns.visit(head_, steps_[step]);
      if (ends_stretch()) carry(earlier_, q_grad_across_, width_ * tile_);
    }
    if (!started) return;
    if (is_long_) add_earlier(earlier_, q_grad_across_, width_ * tile_);
    transpose_matrix(q_, q_grad_across_, tile_, width_, tile_);
    watch(p_, q_, queries_ * width_);
    for (int64_t i = 0; i < queries_; ++i) {
      float* row = p_.q_grad.row<float>(head_, top_ + i);
      for_spans<float>(width_, [&](auto span) HWY_ATTR {
        span.store(row, hn::MulAdd(span.load(q_ + i * width_), scale(), span.load(row)));
      });
    }
  }

 private:
  HWY_INLINE Floats scale() const { return splat(rule_.scale.narrow); }
  bool ends_stretch() { return is_long_ && ++visits_ * tile_ % kStretch == 0; }

  /// Starts a few of the next band's rows on their way to the L2 cache. Its new keys are mostly those on the diagonal.
  HWY_INLINE void prefetch_next_band(int64_t i, std::initializer_list<const Heads*> inputs,
                                     std::initializer_list<const Heads*> results) const {
    const bool is_last = top_ + tile_ >= p_.q.rows;
    const Head head = is_last ? p_.head(std::min(head_.flat + 1, p_.head_count - 1)) : head_;
    const int64_t first = (is_last ? 0 : top_ + tile_) + i;
    const auto prefetch = [&]<class Stored>(const Heads* array, Stored) {
      for (int64_t row = first; row < std::min(first + kLanes<float>, array->rows); ++row) {
        for (int64_t at = 0; at < array->width; at += 64 / sizeof(Stored))
          __builtin_prefetch(array->row<Stored>(head, row) + at, 0, 2);
      }
    };
    for (const Heads* array : inputs) p_.route.bf16_tiles ? prefetch(array, std::uint16_t()) : prefetch(array, float());
    for (const Heads* array : results) prefetch(array, float());
  }

  /// Copies the band's rows, padded with zeros, and their transpose.
  void load_across(const Heads& from, float* rows, float* across) const {
    products_.load_rows(rows, from, top_);
    transpose_matrix(across, rows, from.width, tile_, from.width);
    products_.prepare(across, from.width, tile_);
  }

  void start_backward() {
    load_across(p_.q, q_, q_across_);
    for (int64_t at = 0; at < tile_ * width_; at += kLanes<float>) store(q_ + at, load(q_ + at) * scale());
    // A leak into the other gradients comes from q, or else shows in q's gradient too.
    watch(p_, q_, queries_ * width_);
    load_across(p_.out_grad, out_, out_grad_across_);
    products_.load_rows(out_across_, p_.out, top_);
    std::fill_n(q_grad_across_, width_ * tile_, 0);
    for (int64_t i = 0; i < queries_; ++i) {
      const float* out = out_across_ + i * value_width_;
      Floats delta = splat(0.0F);
      for_spans<float>(value_width_, [&](auto span) HWY_ATTR {
        delta = hn::MulAdd(span.load(out), span.load(out_ + i * value_width_), delta);
      });
      const int64_t query = head_.flat * p_.q.rows + top_ + i;
      deltas_[i] = p_.delta_of(query, sum_lanes(delta));
      if (p_.deltas != nullptr) static_cast<float*>(p_.deltas)[query] = deltas_[i];
      tops_[i] = statistics_[i].top;
      totals_[i] = statistics_[i].inverse;
    }
    products_.prepare(q_, tile_, width_), products_.prepare(out_, tile_, value_width_);
  }

  /// It returns whether the mask leaves anything of the tile.
  bool open_tile(std::size_t step) {
    left_ = steps_[step] * tile_;
    keys_ = std::min(tile_, p_.k.rows - left_);
    mask_ = steps_[step + 1] == kFullTile ? nullptr : masks_ + steps_[step + 1] * tile_;
    if (!rule_.mask.defined()) return true;
    const bool rows_differ = rule_.mask.row_stride != 0;
    uint64_t any = 0;
    for (int64_t key = 0; key < keys_; ++key) {
      uint64_t seen = 0;
      for (int64_t i = 0; i < (rows_differ ? queries_ : 1); ++i)
        seen |= uint64_t{!rule_.hides(mask_start_, top_ + i, left_ + key)} << i;
      any |= masked_[key] = (rows_differ ? seen : -seen) & (mask_ == nullptr ? ~uint64_t{0} : mask_[key]);
    }
    mask_ = masked_.data();
    return any != 0;
  }

  void find_products() {
    products_.find_tile(scores_, p_.k, left_, q_across_);
    if (rule_.bias.defined()) load_bias();
    for (int64_t key = 0; key < keys_ && rule_.key_bias.defined(); ++key)
      key_biases_[key] =
          static_cast<const float*>(rule_.key_bias.data)[key_bias_start_ + rule_.key_bias.place(0, left_ + key)];
    if (function_ != nullptr) apply_function();
  }

  bool computes_in_softmax() const { return rule_.computes_terms && function_ == nullptr; }

  /// Turns the products into finished scores. It keeps what the function was given, and any tanh in product_grads_.
  void apply_function() {
    const auto find_given = [&]<bool kComputes>() HWY_ATTR {
      for (int64_t i = 0; i < tile_; i += kLanes<float>) {
        const Scores<kComputes> scores = unfinished_scores_of<kComputes>(i);
        for (int64_t key = 0, at = i; key < keys_; ++key, at += tile_) {
          const Score<Floats> score = score_of(rule_, load(scores_ + at), scores.pairs(key));
          store(given_ + at, score.value);
          if constexpr (kComputes) store(product_grads_ + at, score.capped);
        }
      }
    };
    rule_.computes_terms ? find_given.template operator()<true>() : find_given.template operator()<false>();
    if (queries_ < tile_) {
      for (int64_t key = 0; key < keys_; ++key)
        masked_[key] = (mask_ == nullptr ? ~uint64_t{0} : mask_[key]) & ((uint64_t{1} << queries_) - 1);
      mask_ = masked_.data();
    }
    function_->find_scores({left_, keys_, mask_}, given_, scores_);
  }

  /// Takes the scores' gradients back through the function, and then through the terms.
  void differentiate_function() {
    function_->differentiate_scores({left_, keys_, mask_}, given_, slopes_);
    for (int64_t i = 0; i < tile_ && (mask_ != nullptr || rule_.computes_terms); i += kLanes<float>) {
      const Scores<true> scores = unfinished_scores_of<true>(i);
      TermSums<float> sums;
      for (int64_t key = 0, at = i; key < keys_; ++key, at += tile_) {
        const Floats gradient = scores.where_present(key, load(slopes_ + at), 0);
        store(slopes_ + at, gradient);
        if (!rule_.computes_terms) continue;
        add_to_term_gradients(rule_, gradient, scores.pairs(key), sums);
        store(product_grads_ + at, product_gradient(rule_, gradient, load(product_grads_ + at), scores.pairs(key)));
      }
      sums.hand_in(rule_, head_, std::identity());
    }
  }

  void load_bias() {
    if (queries_ == tile_ && keys_ == tile_ && rule_.bias.column_stride != 0)
      return transpose_matrix(biases_, static_cast<const float*>(rule_.bias.data) + bias_start_ + bias_offset(0),
                              rule_.bias.row_stride, tile_, tile_);
    for (int64_t i = 0; i < queries_; ++i) {
      const float* row = static_cast<const float*>(rule_.bias.data) + bias_start_ + bias_offset(i);
      if (rule_.bias.column_stride == 0)
        std::fill_n(slopes_ + i * tile_, keys_, *row);
      else
        std::copy_n(row, keys_, slopes_ + i * tile_);
    }
    transpose_matrix(biases_, slopes_, tile_, tile_, tile_);
  }

  int64_t bias_offset(int64_t query) const { return rule_.bias.place(top_ + query, left_); }

  /// Those of one vector of queries. It copies what it needs, since any store might change the band's members.
  template <bool kComputes>
  struct Scores {
    const ScoreRule& rule;
    const Head& head;
    const float *products, *biases, *key_biases;
    const uint64_t* mask;
    int64_t tile, first_query, first_distance;

    HWY_INLINE LanePairs<float, kComputes> pairs(int64_t key) const {
      Floats bias = splat(key_biases[key]);
      if (biases != nullptr) bias += load(biases + key * tile);
      return {bias, head, first_distance + key};
    }

    HWY_INLINE Score<Floats> operator()(int64_t key) const {
      Score<Floats> score = score_of(rule, load(products + key * tile), pairs(key));
      score.value = where_present(key, score.value, -kInfinity<float>);
      return score;
    }

    HWY_INLINE Floats where_present(int64_t key, Floats x, float otherwise) const {
      if (mask == nullptr) return x;
      const uint64_t bits = mask[key] >> first_query;
      return hn::IfThenElse(hn::LoadMaskBits(Tag<float>(), reinterpret_cast<const std::uint8_t*>(&bits)), x,
                            splat(otherwise));
    }
  };

  /// After a function, the softmax takes the scores as they are.
  template <bool kComputes>
  HWY_INLINE Scores<kComputes> scores_of(int64_t i) const {
    if (function_ == nullptr) return unfinished_scores_of<kComputes>(i);
    static const ScoreRule as_they_are{{ScoreRule(), 1, 0, 0}, {}};
    return {as_they_are, head_, scores_ + i, nullptr, key_biases_.data(), mask_, tile_, i, 0};
  }

  template <bool kComputes>
  HWY_INLINE Scores<kComputes> unfinished_scores_of(int64_t i) const {
    return {rule_,
            head_,
            scores_ + i,
            rule_.bias.defined() ? biases_ + i : nullptr,
            key_biases_.data(),
            mask_,
            tile_,
            i,
            rule_.distance(top_ + i, left_)};
  }

  HWY_INLINE Floats dropout_of(int64_t i, int64_t key) const {
    const WordTag<float> words;
    return dropout_factors<float>(p_.dropout, hn::Load(words, &row_keys_[i]),
                                  hn::Set(words, static_cast<uint32_t>(left_ + key)));
  }

  /// The online softmax, for one vector of queries: what was summed under the old maximum is rescaled to the new.
  template <bool kComputes>
  void update_softmax(int64_t i) {
    const auto scores = scores_of<kComputes>(i);
    const Floats unit = splat(rule_.unit.narrow);
    const int64_t tile = tile_, keys = keys_, value_width = value_width_;
    const bool drops = p_.dropout.drops_any();
    float *column = scores_ + i, *out = out_across_ + i;
    const Floats previous = load(&tops_[i]);
    Floats top = previous, other_top = previous;
    for (int64_t key = 0; key < keys; ++key) {
      const Floats x = scores(key).value;
      store(column + key * tile, x);
      top = larger(top, x);
      std::swap(top, other_top);  // Two chains halve the wait for each maximum.
    }
    top = larger(top, other_top);
    const Floats shift = finite_tops(top), kept = exp_nonpositive((previous - shift) * unit);
    Floats total = splat(0.0F);
    for (int64_t key = 0; key < keys; ++key) {
      const Floats weight = exp_nonpositive((load(column + key * tile) - shift) * unit);
      total += weight;
      store(column + key * tile, drops ? weight * dropout_of(i, key) : weight);
    }
    store(&tops_[i], top);
    store(&totals_[i], hn::MulAdd(load(&totals_[i]), kept, total));
    if (hn::AllTrue(Tag<float>(), top == previous)) return;
    for (int64_t d = 0; d < value_width; ++d) store(out + d * tile, load(out + d * tile) * kept);
  }

  void carry_softmax() {
    for (int64_t i = 0; i < tile_; i += kLanes<float>) {
      const Floats kept =
          exp_nonpositive((load(&earlier_tops_[i]) - finite_tops(load(&tops_[i]))) * splat(rule_.unit.narrow));
      for (int64_t at = i; at < value_width_ * tile_; at += tile_) carry(earlier_ + at, out_across_ + at, kept);
      carry(earlier_ + value_width_ * tile_ + i, &totals_[i], kept);
    }
    earlier_tops_ = tops_;
  }

  /// Turns the products into the weights, and the weights' gradient into the scores' and the products'.
  template <bool kComputes>
  void differentiate_softmax(int64_t i) {
    const auto scores = scores_of<kComputes>(i);
    const int64_t tile = tile_, keys = keys_;
    const bool drops = p_.dropout.drops_any();
    float *weights = scores_ + i, *slopes = slopes_ + i;
    const Floats top = load(&tops_[i]), inverse = load(&totals_[i]), delta = load(&deltas_[i]),
                 unit = splat(rule_.unit.narrow);
    TermSums<float> sums;
    for (int64_t key = 0; key < keys; ++key) {
      const Score<Floats> score = scores(key);
      const Floats probability = exp_nonpositive((score.value - top) * unit) * inverse,
                   slope = load(slopes + key * tile);
      const Floats factor = drops ? dropout_of(i, key) : splat(1.0F);
      const Floats score_grad = score_gradient(probability, factor * slope, delta);
      store(weights + key * tile, probability * factor);
      store(slopes + key * tile, score_grad);
      if constexpr (kComputes) {
        add_to_term_gradients(rule_, score_grad, scores.pairs(key), sums);
        store(product_grads_ + i + key * tile, product_gradient(rule_, score_grad, score.capped, scores.pairs(key)));
      }
    }
    if constexpr (kComputes) sums.hand_in(rule_, head_, std::identity());
  }

  void add_to_key_bias_gradient() const {
    float* gradient = rule_.key_bias.grad_of<float>(head_) + left_;
    for (int64_t key = 0; key < keys_; ++key) {
      Floats total = splat(0.0F);
      for (int64_t i = 0; i < tile_; i += kLanes<float>) total += load(slopes_ + key * tile_ + i);
      gradient[key] += sum_lanes(total);
    }
  }

  void add_to_bias_gradient() const {
    transpose_matrix(biases_, slopes_, tile_, tile_, tile_);
    float* gradient = rule_.bias.grad_of<float>(head_);
    for (int64_t i = 0; i < queries_; ++i) {
      float* row = gradient + bias_offset(i);
      for_spans<float>(keys_,
                       [&](auto span) HWY_ATTR { span.store(row, span.load(row) + span.load(biases_ + i * tile_)); });
    }
  }

  const AttentionProblem& p_;
  const ScoreRule& rule_;
  const uint64_t* masks_;
  Head head_;
  int64_t tile_, top_, queries_, width_, value_width_, bias_start_, key_bias_start_, mask_start_;
  Statistics<float>* statistics_;
  TileProducts products_;
  std::span<const int32_t> steps_;
  bool is_long_ = false;
  int64_t visits_ = 0;

  // The tile in hand.
  int64_t left_ = 0, keys_ = 0;
  const uint64_t* mask_ = nullptr;

  // Backward keeps q times the scale in q_, and out_grad in out_.
  float *q_ = nullptr, *q_across_ = nullptr, *q_grad_across_ = nullptr;
  float *out_ = nullptr, *out_across_ = nullptr, *out_grad_across_ = nullptr;
  float *scores_ = nullptr, *slopes_ = nullptr, *biases_ = nullptr, *product_grads_ = nullptr, *given_ = nullptr,
        *earlier_ = nullptr;
  alignas(64) std::array<float, kLargestTile> tops_{}, earlier_tops_{}, totals_{}, deltas_{}, key_biases_{};
  alignas(64) std::array<uint32_t, kLargestTile> row_keys_{};
  std::array<uint64_t, kLargestTile> masked_{};  // The pattern's words, less what the mask hides.
  std::array<int32_t, kLargestTile> query_list_{};
  std::unique_ptr<FunctionRunner> function_;
};

int threads_for_tiles(const AttentionProblem& problem, const TilePlan& plan) {
  return cpu::threads_for(problem.head_count * std::max(plan.by_row.bands, plan.by_row.offsets[plan.by_row.bands]),
                          problem.route.tile * problem.q.width * 8);
}

float* part_of(const Buffer& scratch, int thread) { return elements<float>(scratch) + thread * scratch.size(1); }

void tile_forward(const AttentionProblem& problem, const TilePlan& plan) {
  const int threads = threads_for_tiles(problem, plan);
  const Buffer scratch = Band::scratch_for(problem, threads);
  // A task takes neighbouring bands, which mostly read the same keys. The last go first: they tend to be the longest.
  const int64_t bands = plan.by_row.bands, count = problem.head_count * bands,
                per_task = std::clamp<int64_t>(count / (int64_t{16} * threads), 1, 16);
  cpu::parallel_tasks(ceil_div(count, per_task), threads, [&](int64_t task, int thread) {
    const cpu::AmxScope tiles(problem.route.bf16_tiles != 0);
    const int64_t end = count - task * per_task;
    for (int64_t at = std::max<int64_t>(0, end - per_task); at < end; ++at)
      Band(problem, plan, at / bands, at % bands, part_of(scratch, thread)).forward();
  });
}

void clear(const Heads& gradient) {
  auto* data = static_cast<float*>(gradient.data);
  cpu::parallel_for(gradient.batch * gradient.heads * gradient.rows * gradient.width, 1,
                    [&](int64_t begin, int64_t end) { std::fill(data + begin, data + end, 0); });
}

/// A tile adds to the gradients of its queries and of its keys. Whole heads go to threads where there are enough.
/// Otherwise rows and columns of tiles are dealt into `parts` sets, and each round pairs the sets off differently, as
/// in a Latin square: no two threads ever write one row, and the order of the sums is fixed.
void tile_backward(const AttentionProblem& problem, const TilePlan& plan) {
  for (const Heads* gradient : {&problem.q_grad, &problem.k_grad, &problem.v_grad}) clear(*gradient);
  const int threads = threads_for_tiles(problem, plan);
  const Buffer scratch = Band::scratch_for(problem, threads);
  const LongColumns long_columns(problem, plan);
  const int64_t apart = ceil_div(problem.head_count, problem.heads_in_turn);
  const int64_t parts =
      apart >= int64_t{4} * threads ? 1 : std::min(plan.by_row.bands, threads / std::gcd<int64_t>(threads, apart));
  for (int64_t round = 0; round < parts; ++round) {
    cpu::parallel_tasks(apart * parts, threads, [&](int64_t task, int thread) {
      const cpu::AmxScope tiles(problem.route.bf16_tiles != 0);
      const int64_t part = task % parts, first = task / parts * problem.heads_in_turn;
      for (int64_t head = first; head < std::min(problem.head_count, first + problem.heads_in_turn); ++head) {
        for (int64_t band = part; band < plan.by_row.bands; band += parts) {
          Band(problem, plan, head, band, part_of(scratch, thread))
              .backward((part + round) % parts, parts, long_columns);
        }
      }
    });
  }
  long_columns.finish();
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const TileAttentionKernels TileAttentionKernels::cpu{LACUNA_BEST_TARGET(tile_forward),
                                                               LACUNA_BEST_TARGET(tile_backward)};

}  // namespace lacuna::detail
#endif
