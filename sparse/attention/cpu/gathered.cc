// Attention where each query has blocks of its own, in float32. It goes block by block, and gathers the queries that
// take each into tiles. A block's keys lie across the vector lanes, so only they are ever transposed.

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <utility>

#include "lacuna/sparse/attention/cpu/function_runner.h"
#include "lacuna/sparse/attention/kernels/selections.h"
#include "lacuna/sparse/plan/takers.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/sparse/attention/cpu/gathered.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// These must follow the header above.
#include "lacuna/ops/cpu/small_matrices.h"
#include "lacuna/sparse/attention/cpu/long_sums.h"
#include "lacuna/sparse/attention/cpu/score_lanes.h"
#include "lacuna/sparse/products/cpu/gathered_rows.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

using Floats = Vec<float>;
using Product = SmallProduct<float>;
constexpr int64_t kKeys = 64, kRows = 48;

/// One head's work on one stretch of its lists. Until forward ends, a row's statistics are its top and its total.
class Gatherer {
 public:
  static Buffer scratch_for(const AttentionProblem& p, int threads) {
    return Buffer::zeros({threads, kKeys * (4 * (p.q.width + p.v.width) + 2 * kRows)}, DType::f32, Device::cpu());
  }

  Gatherer(const AttentionProblem& problem, const Selected& selected, const HostTakers& takers, int64_t flat_head,
           int64_t part, int64_t parts, float* scratch)
      : p_(problem),
        rule_(problem.rule),
        selected_(selected),
        takers_(takers),
        head_(problem.head(flat_head)),
        first_list_(selected.lists * part / parts),
        end_list_(selected.lists * (part + 1) / parts),
        width_(problem.q.width),
        value_width_(problem.v.width),
        bias_start_(rule_.bias.start(head_)),
        mask_start_(rule_.mask.start(head_)),
        bias_grad_(rule_.bias.grad_of<float>(head_)),
        has_extras_(rule_.computes_terms || rule_.has_function || rule_.bias.defined() || rule_.mask.defined() ||
                    p_.dropout.drops_any()),
        statistics_(problem.statistics_of<float>(head_)),
        function_(FunctionRunner::make(problem, rule_.score_function, head_, {false, 1, kKeys}, kEveryDuty)) {
    const auto take = [&](int64_t rows) { return std::exchange(scratch, scratch + rows * kKeys); };
    for (float** matrix : {&k_across_, &q_, &k_grad_}) *matrix = take(width_);
    for (float** matrix : {&v_across_, &out_grad_, &v_grad_}) *matrix = take(value_width_);
    for (float** matrix : {&scores_, &slopes_}) *matrix = take(kRows);
    parts_ = take(width_ + value_width_);
    factors_.fill(1);
  }

  void forward() {
    for_queries([&](int64_t query) {
      statistics_[query] = {-kInfinity<float>, 0};
      std::fill_n(p_.out.row<float>(head_, query), value_width_, 0);
    });
    for_pieces(0, 1, [&] {
      load_across(p_.k, k_across_);
      for_tiles({&p_.q, &p_.out}, [&] { has_extras_ ? forward_tile<true>() : forward_tile<false>(); });
    });
    for_queries([&](int64_t query) {
      const Statistics<float> sums = statistics_[query];
      const float factor = finish_row(rule_, head_, true, sums.top, sums.inverse, statistics_[query]);
      add_rows<float>(p_.out.row<float>(head_, query), factor, nullptr, nullptr, 0, value_width_);
      watch(p_, p_.out.row<float>(head_, query), value_width_);
    });
  }

  void start_backward() {
    for_queries([&](int64_t query) {
      const float *out = p_.out.row<float>(head_, query), *out_grad = p_.out_grad.row<float>(head_, query);
      Floats sums = splat(0.0F);
      for_spans<float>(value_width_,
                       [&](auto span) HWY_ATTR { sums = hn::MulAdd(span.load(out), span.load(out_grad), sums); });
      delta_of(query) = p_.delta_of(head_.flat * p_.q.rows + query, sum_lanes(sums));
      std::fill_n(p_.q_grad.row<float>(head_, query), width_, 0);
    });
  }

  /// Adds to the gradients, for the blocks that leave this remainder.
  void backward(int64_t remainder, int64_t modulus) {
    for_pieces(remainder, modulus, [&] {
      load_across(p_.k, k_across_), load_across(p_.v, v_across_);
      watch(p_, k_across_, width_ * columns_);  // A leak into q's gradient comes from here, or shows in k's too.
      int64_t tiles = 0;
      for_tiles({&p_.q, &p_.out_grad, &p_.q_grad}, [&] {
        has_extras_ ? backward_tile<true>() : backward_tile<false>();
        // A block that every query takes is a long sum.
        if (++tiles % (kStretch / kRows) == 0) hand_in_key_gradients();
      });
      hand_in_key_gradients();
    });
  }

 private:
  float& delta_of(int64_t query) const { return static_cast<float*>(p_.deltas)[head_.flat * p_.q.rows + query]; }
  int64_t first_query_of(int64_t list) const { return std::min(list * selected_.queries, p_.q.rows); }

  template <class Body>
  void for_queries(const Body& body) const {
    for (int64_t query = first_query_of(first_list_); query < first_query_of(end_list_); ++query) body(query);
  }

  /// A piece is up to kKeys keys of one block.
  template <class Body>
  void for_pieces(int64_t remainder, int64_t modulus, const Body& body) {
    const int64_t matrix = p_.pattern_matrix(head_.flat);
    for (int64_t block = remainder; block < selected_.block_count; block += modulus) {
      const std::span<const int32_t> all = takers_.of(matrix * selected_.block_count + block);
      lists_ = {std::ranges::lower_bound(all, first_list_), std::ranges::lower_bound(all, end_list_)};
      const int64_t end = std::min((block + 1) * selected_.block_size, p_.k.rows);
      for (left_ = block * selected_.block_size; left_ < end && !lists_.empty(); left_ += kKeys) {
        keys_ = std::min(kKeys, end - left_), columns_ = round_up(keys_, 16);
        if (function_ != nullptr) {
          std::iota(key_list_.begin(), key_list_.begin() + keys_, static_cast<int32_t>(left_));
          function_->take_columns(key_list_.data(), static_cast<int>(keys_));
        }
        body();
      }
    }
  }

  /// Lists the piece's queries a tile at a time, and starts the first lines of their rows on their way to the cache.
  template <class Body>
  void for_tiles(std::initializer_list<const Heads*> arrays, const Body& body) {
    rows_ = 0;
    for (const int64_t list : lists_) {
      for (int64_t query = first_query_of(list); query < first_query_of(list + 1); ++query) {
        seen_[rows_] = std::min(keys_, selected_.range(0, query).end - left_);
        if (seen_[rows_] <= 0) continue;
        for (const Heads* array : arrays) __builtin_prefetch(array->row<float>(head_, query), 0, 2);
        queries_[rows_++] = query;
        if (rows_ == kRows) body(), rows_ = 0;
      }
    }
    if (rows_ > 0) body();
  }

  HWY_INLINE static void copy_row(float* to, const float* from, int64_t width) {
    for_spans<float>(width, [&](auto span) HWY_ATTR { span.store(to, span.load(from)); });
  }

  void load_across(const Heads& from, float* across) const {
    for (int64_t key = 0; key < keys_; ++key)
      copy_row(parts_ + key * from.width, from.row<float>(head_, left_ + key), from.width);
    std::fill(parts_ + keys_ * from.width, parts_ + columns_ * from.width, 0);
    transpose_matrix(across, parts_, from.width, columns_, from.width);
  }

  /// Gathers the tile's rows, and multiplies them by the piece's.
  void multiply(float* products, const Heads& from, float* rows, const float* across) const {
    for (int64_t i = 0; i < rows_; ++i)
      copy_row(rows + i * from.width, from.row<float>(head_, queries_[i]), from.width);
    Product{products, kKeys, rows, from.width, 1, across, columns_, rows_, from.width, columns_}.assign();
  }

  /// parts_ = tile times the piece's rows
  void mix(const float* tile, const Heads& of) const {
    Product{parts_, of.width, tile, kKeys, 1, of.row<float>(head_, left_), of.row_stride, rows_, keys_, of.width}
        .assign();
  }

  void find_extras(int64_t i) {
    const int64_t query = queries_[i];
    const DropoutMask& dropout = p_.dropout;
    const uint32_t row_key = dropout.drops_any() ? dropout.row_key(head_.flat * p_.q.rows + query) : 0;
    for (int64_t j = 0; j < seen_[i]; ++j) {
      const int64_t key = left_ + j;
      distances_[j] = rule_.distance(query, key);
      if (rule_.bias.defined())
        biases_[j] = static_cast<const float*>(rule_.bias.data)[bias_start_ + rule_.bias.place(query, key)];
      hidden_[j] = rule_.mask.defined() && rule_.hides(mask_start_, query, key) ? 1 : 0;
      if (dropout.drops_any())
        factors_[j] = dropout.keeps(row_key, static_cast<uint32_t>(key)) ? static_cast<float>(dropout.scale) : 0;
    }
  }

  template <bool kHasExtras>
  HWY_INLINE LanePairs<float, kHasExtras> pairs_of(Span<float, true> span) const {
    return {kHasExtras ? span.load(biases_.data()) : splat(0.0F), head_, 0, &distances_[span.begin]};
  }

  template <bool kHasExtras>
  HWY_INLINE auto present(int64_t i, Span<float, true> span) const {
    const auto seen = hn::FirstN(Tag<float>(), std::max<int64_t>(seen_[i] - span.begin, 0));
    return kHasExtras ? hn::And(seen, span.load(hidden_.data()) == splat(0.0F)) : seen;
  }

  template <class Body>
  HWY_INLINE void for_vectors(const Body& body) const {
    for (int64_t begin = 0, end = columns_; begin < end; begin += kLanes<float>)
      body(Span<float, true>{begin, kLanes<float>});
  }

  /// Leaves the finished scores of a row in finished_.
  void apply_function(int64_t i, const float* products) {
    for_vectors([&](auto span) HWY_ATTR {
      span.store(given_.data(), score_of(rule_, span.load(products), pairs_of<true>(span)).value);
    });
    present_ = ~uint64_t{0} >> (kKeys - seen_[i]);
    for (int64_t j = 0; rule_.mask.defined() && j < seen_[i]; ++j) present_ ^= uint64_t{hidden_[j] != 0} << j;
    function_->find_scores({queries_[i], 1, &present_}, given_.data(), finished_.data());
  }

  template <bool kHasExtras>
  void forward_tile() {
    multiply(scores_, p_.q, q_, k_across_);
    const Floats unit = splat(rule_.unit.narrow);
    std::array<float, kRows> kept;
    for (int64_t i = 0; i < rows_; ++i) {
      if (kHasExtras) find_extras(i);
      float* row = scores_ + i * kKeys;
      const bool has_function = kHasExtras && function_ != nullptr;
      if (has_function) apply_function(i, row);
      Statistics<float>& sums = statistics_[queries_[i]];
      Floats tops = splat(sums.top), totals = splat(0.0F);
      for_vectors([&](auto span) HWY_ATTR {
        const Floats score =
            hn::IfThenElse(present<kHasExtras>(i, span),
                           has_function ? span.load(finished_.data())
                                        : score_of(rule_, span.load(row), pairs_of<kHasExtras>(span)).value,
                           splat(-kInfinity<float>));
        span.store(row, score);
        tops = larger(tops, score);
      });
      const float top = hn::ReduceMax(Tag<float>(), tops);
      const Floats shift = splat(finite_top(top));
      for_vectors([&](auto span) HWY_ATTR {
        const Floats weights = exp_nonpositive((span.load(row) - shift) * unit);
        totals += weights;
        span.store(row, kHasExtras ? weights * span.load(factors_.data()) : weights);
      });
      kept[i] = hn::GetLane(exp_nonpositive((splat(sums.top) - shift) * unit));
      sums = {top, sums.inverse * kept[i] + sum_lanes(totals)};
    }
    mix(scores_, p_.v);
    for (int64_t i = 0; i < rows_; ++i) {
      float* out = p_.out.row<float>(head_, queries_[i]);
      for_spans<float>(value_width_, [&, part = parts_ + i * value_width_](auto span) HWY_ATTR {
        span.store(out, hn::MulAdd(span.load(out), splat(kept[i]), span.load(part)));
      });
    }
  }

  template <bool kHasExtras>
  void backward_tile() {
    multiply(scores_, p_.q, q_, k_across_);
    multiply(slopes_, p_.out_grad, out_grad_, v_across_);
    const Floats unit = splat(rule_.unit.narrow), scale = splat(rule_.scale.narrow);
    for (int64_t i = 0; i < rows_; ++i) {
      if (kHasExtras) find_extras(i);
      float *weights = scores_ + i * kKeys, *slopes = slopes_ + i * kKeys;
      const Statistics<float> saved = statistics_[queries_[i]];
      const Floats delta = splat(delta_of(queries_[i]));
      const bool has_function = kHasExtras && function_ != nullptr;
      if (has_function) apply_function(i, weights);
      const auto differentiate_terms = [&](auto span, Floats gradient, Floats capped) HWY_ATTR {
        const auto pairs = pairs_of<kHasExtras>(span);
        const Floats score_grad = hn::IfThenElseZero(present<kHasExtras>(i, span), gradient);
        add_to_term_gradients(rule_, score_grad, pairs, term_sums_);
        if (kHasExtras) span.store(score_grads_.data(), score_grad);
        span.store(slopes, product_gradient(rule_, score_grad, capped, pairs) * scale);
      };
      for_vectors([&](auto span) HWY_ATTR {
        const Score<Floats> score = score_of(rule_, span.load(weights), pairs_of<kHasExtras>(span));
        const Floats value = has_function ? span.load(finished_.data()) : score.value;
        const Floats factors = kHasExtras ? span.load(factors_.data()) : splat(1.0F);
        const Floats weight = hn::IfThenElseZero(
            present<kHasExtras>(i, span), exp_nonpositive((value - splat(saved.top)) * unit) * splat(saved.inverse));
        const Floats gradient = score_gradient(weight, factors * span.load(slopes), delta);
        span.store(weights, weight * factors);
        if (!has_function) return differentiate_terms(span, gradient, score.capped);
        span.store(score_grads_.data(), gradient), span.store(capped_.data(), score.capped);
      });
      if (has_function) {
        function_->differentiate_scores({queries_[i], 1, &present_}, given_.data(), score_grads_.data());
        for_vectors([&](auto span) HWY_ATTR {
          differentiate_terms(span, span.load(score_grads_.data()), span.load(capped_.data()));
        });
      }
      for (int64_t j = 0; kHasExtras && bias_grad_ != nullptr && j < seen_[i]; ++j)
        bias_grad_[rule_.bias.place(queries_[i], left_ + j)] += score_grads_[j];
    }
    if (kHasExtras) term_sums_.hand_in(rule_, head_, std::identity());
    Product{v_grad_, value_width_, scores_, 1, kKeys, out_grad_, value_width_, keys_, rows_, value_width_}.add();
    Product{k_grad_, width_, slopes_, 1, kKeys, q_, width_, keys_, rows_, width_}.add();
    mix(slopes_, p_.k);
    for (int64_t i = 0; i < rows_; ++i)
      add_earlier(parts_ + i * width_, p_.q_grad.row<float>(head_, queries_[i]), width_);
  }

  void hand_in_key_gradients() const {
    for (const auto& [sums, gradient] : {std::pair(k_grad_, &p_.k_grad), std::pair(v_grad_, &p_.v_grad)}) {
      for (int64_t key = 0; key < keys_; ++key)
        add_earlier(sums + key * gradient->width, gradient->row<float>(head_, left_ + key), gradient->width);
      watch(p_, sums, keys_ * gradient->width);
      std::fill_n(sums, keys_ * gradient->width, 0);
    }
  }

  const AttentionProblem& p_;
  const ScoreRule& rule_;
  const Selected& selected_;
  const HostTakers& takers_;
  Head head_;
  int64_t first_list_, end_list_, width_, value_width_, bias_start_, mask_start_;
  float* bias_grad_;
  bool has_extras_;
  Statistics<float>* statistics_;
  std::unique_ptr<FunctionRunner> function_;
  TermSums<float> term_sums_;

  // The piece and the tile in hand.
  std::span<const int32_t> lists_;
  int64_t left_ = 0, keys_ = 0, columns_ = 0, rows_ = 0;
  std::array<int64_t, kRows> queries_{}, seen_{};
  std::array<int32_t, kKeys> key_list_{};
  float *k_across_ = nullptr, *v_across_ = nullptr, *q_ = nullptr, *out_grad_ = nullptr, *k_grad_ = nullptr,
        *v_grad_ = nullptr;
  float *scores_ = nullptr, *slopes_ = nullptr, *parts_ = nullptr;
  // The row in hand.
  std::array<int64_t, kKeys> distances_{};
  std::array<float, kKeys> biases_{}, hidden_{}, factors_{}, score_grads_{}, given_{}, finished_{}, capped_{};
  uint64_t present_ = 0;
};

int threads_for_pairs(const AttentionProblem& p, const Selected& selected) {
  return cpu::threads_for(p.head_count * p.q.rows, selected.most_blocks() * selected.block_size * p.q.width / 8);
}

/// Into how many stretches to cut the lists, so that this many heads share out evenly.
int64_t parts_for(const Selected& selected, int64_t heads, int threads) {
  return heads >= int64_t{4} * threads ? 1 : std::min(selected.lists, threads / std::gcd<int64_t>(threads, heads));
}

void gathered_forward(const AttentionProblem& p, const Selected& selected) {
  const HostTakers takers(selected);
  const int threads = threads_for_pairs(p, selected);
  const Buffer scratch = Gatherer::scratch_for(p, threads);
  const int64_t parts = parts_for(selected, p.head_count, threads);
  cpu::parallel_tasks(p.head_count * parts, threads, [&](int64_t task, int thread) {
    Gatherer(p, selected, takers, task / parts, task % parts, parts,
             elements<float>(scratch) + thread * scratch.size(1))
        .forward();
  });
}

/// As in the tile kernel, each round pairs the stretches of queries with other sets of blocks.
void gathered_backward(const AttentionProblem& p, const Selected& selected) {
  const HostTakers takers(selected);
  const int threads = threads_for_pairs(p, selected);
  const Buffer scratch = Gatherer::scratch_for(p, threads);
  const int64_t apart = ceil_div(p.head_count, p.heads_in_turn), parts = parts_for(selected, apart, threads);
  for (int64_t round = 0; round < parts; ++round) {
    cpu::parallel_tasks(apart * parts, threads, [&](int64_t task, int thread) {
      const int64_t part = task % parts, first = task / parts * p.heads_in_turn;
      for (int64_t head = first; head < std::min(p.head_count, first + p.heads_in_turn); ++head) {
        Gatherer gatherer(p, selected, takers, head, part, parts, elements<float>(scratch) + thread * scratch.size(1));
        if (round == 0) gatherer.start_backward();
        gatherer.backward((part + round) % parts, parts);
      }
    });
  }
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const SelectionKernels SelectionKernels::cpu{LACUNA_BEST_TARGET(gathered_forward),
                                                       LACUNA_BEST_TARGET(gathered_backward)};

}  // namespace lacuna::detail
#endif
