// Attention entry by entry. Unless each thread can have whole heads, backward goes along the rows for q's gradient and
// then along the columns for the others, so that a thread writes only lines of its own.

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "lacuna/sparse/attention/cpu/function_runner.h"
#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/sparse/attention/cpu/rows.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// These must follow the header above.
#include "lacuna/ops/cpu/combine.h"
#include "lacuna/sparse/attention/cpu/long_sums.h"
#include "lacuna/sparse/attention/cpu/near_rows.h"
#include "lacuna/sparse/attention/cpu/score_lanes.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

enum class Pass {
  forward,
  rows,     ///< Finds q's gradient.
  columns,  ///< Finds the other gradients.
  both,     ///< Goes along the rows, and adds to the other gradients on the way.
};

template <class T, class Stored>
HWY_INLINE void widen_row(T* out, const Stored* row, int64_t step, int64_t width) {
  int64_t at = 0;
  if constexpr (sizeof(T) == 4) {
    for (; step == 1 && at + kLanes<T> <= width; at += kLanes<T>)
      hn::StoreU(hn::PromoteTo(Tag<T>(), hn::LoadU(hn::Rebind<Stored, Tag<T>>(), row + at)), Tag<T>(), out + at);
  }
  for (; at < width; ++at) out[at] = hwy::ConvertScalarTo<float>(row[at * step]);
}

/// One head's rows or columns, a chunk of entries at a time. "Own" is the line's query or key, and "other" an entry's.
template <class T, Pass kPass>
class Lines {
 public:
  static constexpr bool kByRow = kPass != Pass::columns;
  static constexpr int kChunk = 32;
  static constexpr Duty kDuty = kPass == Pass::both ? kEveryDuty : kByRow ? kQueriesDuty : kKeysDuty;

  Lines(const AttentionProblem& problem, const RowLists& lists, int64_t flat_head, bool prefetches = true)
      : p_(problem),
        rule_(problem.rule),
        lists_(lists),
        head_(problem.head(flat_head)),
        first_line_(problem.pattern_matrix(flat_head) * (kByRow ? problem.q.rows : problem.k.rows)),
        first_query_(flat_head * problem.q.rows),
        mask_start_(rule_.mask.start(head_)),
        biases_{start_of(rule_.bias), start_of(rule_.entry_bias), start_of(rule_.key_bias)},
        bias_grads_{rule_.bias.grad_of<T>(head_), rule_.entry_bias.grad_of<T>(head_), rule_.key_bias.grad_of<T>(head_)},
        has_biases_(rule_.has_biases()),
        prefetches_(prefetches),
        statistics_(problem.statistics_of<T>(head_)),
        deltas_(kPass == Pass::forward ? nullptr : static_cast<T*>(problem.deltas) + first_query_),
        product_(FunctionRunner::make(problem, rule_.product_function, head_, {!kByRow, 1, kChunk}, kDuty)),
        score_(FunctionRunner::make(problem, rule_.score_function, head_, {!kByRow, 1, kChunk}, kDuty)) {
    dropout_factors_.fill(1);
  }

  /// In forward. The scratch has room for the keys and the values of a chunk, and starts as zeros.
  void widen_from(const StoredKeys& stored, T* scratch) { stored_ = &stored, widened_ = scratch; }

  void visit(int64_t begin, int64_t end) {
    for (own_ = begin; own_ < end; ++own_) {
      if (own_ + 1 < end) prefetch_own_rows(own_ + 1);
      kPass == Pass::forward ? forward() : backward();
    }
  }

 private:
  void forward() {
    T* out = own_row(p_.out);
    const int64_t width = p_.v.width;
    std::fill_n(out, width, 0);
    T top = -kInfinity<T>, earlier_top = top;
    Vec<T> totals = splat<T>(0);
    const auto add_chunk = [&]() HWY_ATTR {
      const T previous = top;
      Vec<T> tops = splat(top);
      for_vectors([&](auto span) HWY_ATTR { tops = larger(tops, span.load(scores_.data())); });
      top = hn::ReduceMax(Tag<T>(), tops);
      const Vec<T> shift = splat(finite_top(top)), kept = exponential(splat(previous) - shift);
      totals *= kept;
      for_vectors([&](auto span) HWY_ATTR {
        const Vec<T> weights = exponential(span.load(scores_.data()) - shift);
        totals += weights;
        span.store(scores_.data(), weights * span.load(dropout_factors_.data()));
      });
      add_rows(out, hn::GetLane(kept), scores_.data(), seconds_.data(), count_, width);
    };
    const bool is_long = for_chunks(add_chunk, [&]() HWY_ATTR {
      const Vec<T> kept = exponential(splat(std::exchange(earlier_top, top) - finite_top(top)));
      for (int64_t at = 0; at < width; at += kLanes<T>) carry(&earlier_[at], out + at, kept);
      std::array<T, kLanes<T>> lanes;
      hn::StoreU(totals, Tag<T>(), lanes.data());
      carry(&earlier_[width], lanes.data(), kept);
      totals = hn::LoadU(Tag<T>(), lanes.data());
    });
    if (is_long) add_earlier(earlier_.data(), out, width), totals += hn::LoadU(Tag<T>(), &earlier_[width]);
    const T factor = finish_row(rule_, head_, true, top, sum_lanes(totals), statistics_[own_]);
    add_rows<T>(out, factor, nullptr, nullptr, 0, width);
  }

  void backward() {
    const T* own_second = own_row(kByRow ? p_.out_grad : p_.v);
    T *first_grad = own_row(kByRow ? p_.q_grad : p_.k_grad), *v_grad = kByRow ? nullptr : own_row(p_.v_grad);
    std::fill_n(first_grad, p_.q.width, 0);
    if constexpr (kByRow) {
      const T* out = own_row(p_.out);
      Vec<T> products = splat<T>(0);
      for_spans<T>(p_.v.width,
                   [&](auto span) HWY_ATTR { products = hn::MulAdd(span.load(out), span.load(own_second), products); });
      deltas_[own_] = p_.delta_of(first_query_ + own_, sum_lanes(products));
    } else {
      std::fill_n(v_grad, p_.v.width, 0);
    }
    const auto add_chunk = [&]() HWY_ATTR {
      for_vectors([&](auto span) HWY_ATTR {
        if (kPass == Pass::both && prefetches_) prefetch_gradients(span.begin);
        differentiate_softmax(span, own_second);
        if (score_ == nullptr) differentiate_terms(span);
      });
      if (score_ != nullptr) {
        score_->differentiate_scores({own_}, given_.data(), score_grads_.data());
        for_vectors([&](auto span) HWY_ATTR { differentiate_terms(span); });
      }
      if (kPass != Pass::rows && has_biases_) add_to_bias_gradients();
      if (kPass != Pass::rows && rule_.computes_terms) term_sums_.hand_in(rule_, head_, std::identity());
      if (product_ == nullptr)
        add_rows<T>(first_grad, 1, slopes_.data(), firsts_.data(), count_, p_.q.width);
      else
        differentiate_products(first_grad);
      if constexpr (kPass == Pass::columns) add_rows<T>(v_grad, 1, scores_.data(), seconds_.data(), count_, p_.v.width);
      if constexpr (kPass == Pass::both) add_to_key_gradients();
    };
    const bool is_long = for_chunks(add_chunk, [&]() HWY_ATTR {
      carry(earlier_.data(), first_grad, p_.q.width);
      if constexpr (!kByRow) carry(&earlier_[p_.q.width], v_grad, p_.v.width);
    });
    if (is_long) add_earlier(earlier_.data(), first_grad, p_.q.width);
    if (is_long && !kByRow) add_earlier(&earlier_[p_.q.width], v_grad, p_.v.width);
  }

  HWY_INLINE Vec<T> exponential(Vec<T> below_top) const {
    return exp_nonpositive(below_top * splat(rule_.unit.as<T>()));
  }

  HWY_INLINE LanePairs<T, true> pairs_of(Span<T, true> span) const {
    return {span.load(bias_sums_.data()), head_, 0, &distances_[span.begin]};
  }

  /// Turns the scores into the weights, and finds their gradients.
  HWY_INLINE void differentiate_softmax(Span<T, true> span, const T* own_second) {
    const auto of_query = [&](const auto& value_of) HWY_ATTR {
      if constexpr (kByRow) return splat<T>(value_of(own_));
      std::array<T, kLanes<T>> lanes;
      for (int i = 0; i < kLanes<T>; ++i) lanes[i] = value_of(others_[span.begin + i]);
      return hn::LoadU(Tag<T>(), lanes.data());
    };
    const Vec<T> factors = span.load(dropout_factors_.data()),
                 slopes = dot_rows(own_second, &seconds_[span.begin], p_.v.width),
                 top = of_query([&](int64_t query) { return statistics_[query].top; }),
                 inverse = of_query([&](int64_t query) { return statistics_[query].inverse; }),
                 delta = of_query([&](int64_t query) { return deltas_[query]; });
    const Vec<T> probabilities = exponential(span.load(scores_.data()) - top) * inverse;
    span.store(scores_.data(), probabilities * factors);
    span.store(score_grads_.data(), score_gradient(probabilities, factors * slopes, delta));
  }

  /// Goes on to the gradients of the products.
  HWY_INLINE void differentiate_terms(Span<T, true> span) {
    const Vec<T> score_grads = span.load(score_grads_.data());
    const auto pairs = pairs_of(span);
    if constexpr (kPass != Pass::rows) add_to_term_gradients(rule_, score_grads, pairs, term_sums_);
    span.store(slopes_.data(),
               product_gradient(rule_, score_grads, span.load(capped_.data()), pairs) * pairs.all(rule_.scale));
  }

  void differentiate_products(T* first_grad) {
    product_->differentiate_products(slopes_.data());
    const T* terms = static_cast<const T*>(product_->product_gradient(kByRow ? 0 : 1));
    combine_rows(Combine::sum, first_grad, terms, count_, p_.q.width);
  }

  HWY_INLINE void add_to_key_gradients() const {
    const Heads k_grad = p_.k_grad, v_grad = p_.v_grad;  // Copies, which no store can change.
    T *keys = k_grad.row<T>(head_), *values = v_grad.row<T>(head_);
    const T *q = own_row(p_.q), *out_grad = own_row(p_.out_grad);
    const T* terms = product_ == nullptr ? nullptr : static_cast<const T*>(product_->product_gradient(1));
    for (int i = 0, count = count_; i < count; ++i) {
      const int64_t key = others_[i];
      add_scaled(keys + key * k_grad.row_stride, terms == nullptr ? slopes_[i] : 1,
                 terms == nullptr ? q : terms + i * k_grad.width, k_grad.width);
      add_scaled(values + key * v_grad.row_stride, scores_[i], out_grad, v_grad.width);
    }
  }

  T* own_row(const Heads& array) const { return array.row<T>(head_, own_); }
  int64_t query_of(int i) const { return kByRow ? own_ : others_[i]; }
  int64_t key_of(int i) const { return kByRow ? others_[i] : own_; }

  HWY_INLINE void prefetch_own_rows(int64_t line) const {
    const auto start = [&](const Heads& array) HWY_ATTR { prefetch_row(array.row<T>(head_, line), array.width); };
    start(kByRow ? p_.q : p_.k);
    start(kByRow ? p_.out : p_.v);
    if constexpr (kPass == Pass::forward) return;
    start(kByRow ? p_.q_grad : p_.k_grad);
    start(kByRow ? p_.out_grad : p_.v_grad);
  }

  HWY_INLINE void prefetch_gradients(int64_t first) const {
    const T *keys = p_.k_grad.row<T>(head_), *values = p_.v_grad.row<T>(head_);
    for (int64_t i = first; i < first + kLanes<T>; ++i) {
      prefetch_row(keys + others_[i] * p_.k_grad.row_stride, p_.k_grad.width);
      prefetch_row(values + others_[i] * p_.v_grad.row_stride, p_.v_grad.width);
    }
  }

  const T* start_of(const PairTable& bias) const {
    return bias.defined() ? static_cast<const T*>(bias.data) + bias.start(head_) : nullptr;
  }

  /// An entry's place in each of the biases.
  std::array<int64_t, 3> bias_offsets(int i) const {
    return {rule_.bias.place(query_of(i), key_of(i)),
            rule_.entry_bias.place(0, lists_.entry_number(begin_ + indices_[i])), rule_.key_bias.place(0, key_of(i))};
  }

  void add_to_bias_gradients() const {
    for (int i = 0; i < count_; ++i) {
      const std::array offsets = bias_offsets(i);
      for (int which = 0; which < 3; ++which) {
        if (bias_grads_[which] != nullptr) bias_grads_[which][offsets[which]] += score_grads_[i];
      }
    }
  }

  void find_extras() {
    for (int i = 0; has_biases_ && i < count_; ++i) {
      const std::array offsets = bias_offsets(i);
      bias_sums_[i] = 0;
      for (int which = 0; which < 3; ++which)
        bias_sums_[i] += biases_[which] == nullptr ? 0 : biases_[which][offsets[which]];
    }
    for (int i = 0; rule_.computes_terms && i < count_; ++i) distances_[i] = rule_.distance(query_of(i), key_of(i));
    const DropoutMask& mask = p_.dropout;
    for (int i = 0; mask.drops_any() && i < count_; ++i) {
      const bool keeps = mask.keeps(mask.row_key(first_query_ + query_of(i)), static_cast<uint32_t>(key_of(i)));
      dropout_factors_[i] = keeps ? static_cast<T>(mask.scale) : 0;
    }
  }

  /// A chunk is padded to whole vectors, with its last entry and a score of -inf.
  template <class Body>
  HWY_INLINE void for_vectors(const Body& body) const {
    for (int64_t begin = 0; begin < count_; begin += kLanes<T>) body(Span<T, true>{begin, kLanes<T>});
  }

  /// Lists the next entries that the mask lets through, and moves `next` past them.
  HWY_INLINE int list_chunk(RowCursor& cursor, int32_t& next, int32_t length) {
    if (!rule_.mask.defined()) {
      const int count = std::min(kChunk, length - next);
      for (int i = 0; i < count; ++i) others_[i] = cursor.column(next + i);
      if (has_biases_) std::iota(indices_.begin(), indices_.begin() + count, next);
      next += count;
      return count;
    }
    int count = 0;
    for (; next < length && count < kChunk; ++next) {
      others_[count] = cursor.column(indices_[count] = next);
      if (!rule_.hides(mask_start_, query_of(count), key_of(count))) ++count;
    }
    return count;
  }

  template <class Stored>
  void widen_chunk(int padded) {
    T* next = widened_;
    for (int i = 0; i < padded; ++i) {
      for (const int which : {0, 1}) {
        const Heads& array = which == 0 ? p_.k : p_.v;
        widen_row(next, array.row<Stored>(head_, others_[i]), stored_->steps[which], stored_->widths[which]);
        (which == 0 ? firsts_ : seconds_)[i] = std::exchange(next, next + array.width);
      }
    }
  }

  HWY_INLINE void find_scores(const T* own_first) {
    const auto finish = [&](auto span, Vec<T> scores) HWY_ATTR {
      span.store(scores_.data(),
                 hn::IfThenElse(hn::FirstN(Tag<T>(), count_ - span.begin), scores, splat(-kInfinity<T>)));
    };
    if (product_ != nullptr) {
      product_->take_columns(others_.data(), count_);
      product_->find_products(own_, own_first, reinterpret_cast<const void* const*>(firsts_.data()), scores_.data());
    }
    for_vectors([&](auto span) HWY_ATTR {
      const Vec<T> products =
          product_ == nullptr ? dot_rows(own_first, &firsts_[span.begin], p_.q.width) : span.load(scores_.data());
      const auto score = score_of(rule_, products, pairs_of(span));
      if constexpr (kPass != Pass::forward) span.store(capped_.data(), score.capped);
      score_ == nullptr ? finish(span, score.value) : span.store(given_.data(), score.value);
    });
    if (score_ == nullptr) return;
    score_->take_columns(others_.data(), count_);
    score_->find_scores({own_}, given_.data(), scores_.data());
    for_vectors([&](auto span) HWY_ATTR { finish(span, span.load(scores_.data())); });
  }

  void fetch_next_line(const Heads& first, const Heads& second) {
    const int64_t line = first_line_ + own_ + 1;
    const std::span others(lists_.columns + lists_.offsets[line], std::min<int64_t>(lists_.length(line), kChunk));
    const auto lines = kPass == Pass::both ? ahead_.list(others, head_, {&first, &second, &p_.k_grad, &p_.v_grad})
                                           : ahead_.list(others, head_, {&first, &second});
    if (product_ != nullptr) return product_->fetch_meanwhile(lines);
    for (const void* at : lines) __builtin_prefetch(at, 0, 2);
  }

  /// Finds each chunk's rows, dropout and scores, then calls `body`. It returns whether the line is a long sum, in
  /// which case it has called `carry_over` now and then, and last of all.
  template <class Body, class Carry>
  HWY_INLINE bool for_chunks(const Body& body, const Carry& carry_over) {
    const Heads &first = kByRow ? p_.k : p_.q, &second = kByRow ? p_.v : p_.out_grad;
    const bool widens = kPass == Pass::forward && sizeof(T) == 4 && stored_ != nullptr;
    const T *first_rows = widens ? nullptr : first.row<T>(head_),
            *second_rows = widens ? nullptr : second.row<T>(head_), *own_first = own_row(kByRow ? p_.q : p_.k);
    const int64_t first_stride = first.row_stride, second_stride = second.row_stride, line = first_line_ + own_;
    const auto length = static_cast<int32_t>(lists_.length(line));
    const bool is_long = length > kLongSum;
    const int64_t second_line = std::min(first.width, second.width) > 16 ? 16 : 0;
    // Within a long line, or the second cache, the processor keeps up by itself.
    const bool is_far = prefetches_ && length <= kChunk && first.rows * (first.width + second.width) >= 1 << 20;
    const bool looks_ahead = lists_.columns != nullptr && !widens && own_ + 1 < (kByRow ? p_.q.rows : p_.k.rows) &&
                             (is_far || product_ != nullptr);
    if (is_long) earlier_.assign(p_.q.width + p_.v.width, 0);
    begin_ = lists_.offsets[line];
    RowCursor cursor(lists_, line);
    for (int32_t next = 0, chunks = 1; next < length; ++chunks) {
      const int count = count_ = list_chunk(cursor, next, length);
      // Among so many gathers, the processor loses track of the list itself.
      for (int ahead = kChunk; lists_.columns != nullptr && ahead < 2 * kChunk; ahead += kChunk / 2)
        __builtin_prefetch(lists_.columns + begin_ + next + ahead);
      const auto padded = static_cast<int>(round_up(count, kLanes<T>));
      for (int i = count; i < padded; ++i) others_[i] = others_[count - 1];
      if (widens)
        stored_->dtype == DType::f16 ? widen_chunk<hwy::float16_t>(padded) : widen_chunk<hwy::bfloat16_t>(padded);
      for (int i = 0; !widens && i < padded; ++i) {
        const int32_t other = others_[i];
        firsts_[i] = first_rows + other * first_stride;
        seconds_[i] = second_rows + other * second_stride;
        if (!prefetches_ || i >= count) continue;
        // The processor follows on from the first two lines of each.
        for (const T* row : {firsts_[i], seconds_[i]}) __builtin_prefetch(row), __builtin_prefetch(row + second_line);
      }
      if (looks_ahead && next == length) fetch_next_line(first, second);
      find_extras();
      if (count > 0) find_scores(own_first), body();
      if (is_long && (chunks % (kStretch / kChunk) == 0 || next == length)) carry_over();
    }
    return is_long;
  }

  const AttentionProblem& p_;
  const ScoreRule& rule_;
  const RowLists& lists_;
  Head head_;
  int64_t first_line_, first_query_, mask_start_;
  std::array<const T*, 3> biases_;
  std::array<T*, 3> bias_grads_;
  bool has_biases_, prefetches_;
  Statistics<T>* statistics_;
  T* deltas_;
  std::unique_ptr<FunctionRunner> product_, score_;
  TermSums<T> term_sums_;
  std::vector<T> earlier_;
  RowsAhead<T, kChunk> ahead_;
  const StoredKeys* stored_ = nullptr;
  T* widened_ = nullptr;

  int64_t own_ = 0, begin_ = 0;
  int count_ = 0;
  std::array<int32_t, kChunk> others_{}, indices_{};
  std::array<int64_t, kChunk> distances_{};
  std::array<const T*, kChunk> firsts_{}, seconds_{};  // Rows of k and v, or of q and out_grad.
  alignas(64) std::array<T, kChunk> scores_{}, given_{}, capped_{}, slopes_{}, score_grads_{}, bias_sums_{},
      dropout_factors_{};
};

constexpr int64_t kLinesPerTask = 64;

int threads_for_lines(const AttentionProblem& problem, const RowLists& lists, int64_t heads, int64_t lines) {
  return cpu::threads_for(heads * std::max(lines, lists.offsets[lines]), problem.q.width);
}

/// Shares out the lines of each head.
template <class T, Pass kPass>
void for_lines(const AttentionProblem& problem, const RowLists& lists) {
  constexpr bool kByRow = kPass != Pass::columns;
  const int64_t count = kByRow ? problem.q.rows : problem.k.rows, blocks = ceil_div(count, kLinesPerTask),
                in_turn = kByRow ? 1 : problem.heads_in_turn;
  AttentionProblem packed = problem;
  const auto visit_heads = [&](int64_t first_head, int64_t heads) {
    cpu::parallel_tasks(
        ceil_div(heads, in_turn) * blocks, threads_for_lines(problem, lists, heads, count),
        [&](int64_t task, int /*thread*/) {
          const int64_t begin = task % blocks * kLinesPerTask;
          for (int64_t head = task / blocks * in_turn; head < std::min(heads, (task / blocks + 1) * in_turn); ++head)
            Lines<T, kPass>(packed, lists, first_head + head).visit(begin, std::min(count, begin + kLinesPerTask));
        });
  };
  Heads &first = kByRow ? packed.k : packed.q, &second = kByRow ? packed.v : packed.out_grad;
  if (!suits_packing(problem, first, second, lists.offsets[count])) return visit_heads(0, problem.head_count);

  const std::array sources{first, second};
  const Buffer memory = pack<T>({&first, &second});
  for (int64_t flat = 0; flat < problem.head_count; ++flat) {
    cpu::parallel_for(first.rows, first.row_stride, [&](int64_t begin, int64_t end) {
      copy_rows<T>(first, sources[0], problem.head(flat), begin, end);
      copy_rows<T>(second, sources[1], problem.head(flat), begin, end);
    });
    visit_heads(flat, 1);
  }
}

/// Gives each thread whole heads, so that backward can take one pass.
template <class T>
void differentiate_heads(const AttentionProblem& problem, const RowLists& rows) {
  const int threads = threads_for_lines(problem, rows, problem.head_count, problem.q.rows);
  const int64_t keys = problem.k.rows, in_turn = problem.heads_in_turn;
  const bool packs = suits_packing(problem, problem.k, problem.v, rows.offsets[problem.q.rows]);
  std::vector<AttentionProblem> problems(threads, problem);
  std::vector<Buffer> memory;
  for (AttentionProblem& own : problems) {
    if (packs) memory.push_back(pack<T>({&own.k, &own.v, &own.k_grad, &own.v_grad}));
  }
  cpu::parallel_tasks(ceil_div(problem.head_count, in_turn), threads, [&](int64_t task, int thread) {
    const AttentionProblem& own = problems[thread];
    for (int64_t flat = task * in_turn; flat < std::min(problem.head_count, (task + 1) * in_turn); ++flat) {
      const Head head = problem.head(flat);
      if (packs) copy_rows<T>(own.k, problem.k, head, 0, keys), copy_rows<T>(own.v, problem.v, head, 0, keys);
      for (int64_t key = 0; key < keys; ++key) {
        for (const Heads* gradient : {&own.k_grad, &own.v_grad})
          std::fill_n(gradient->row<T>(head, key), gradient->width, 0);
      }
      // The processor finds four packed rows by itself.
      Lines<T, Pass::both>(own, rows, flat, !packs).visit(0, problem.q.rows);
      if (packs)
        copy_rows<T>(problem.k_grad, own.k_grad, head, 0, keys),
            copy_rows<T>(problem.v_grad, own.v_grad, head, 0, keys);
    }
  });
}

void row_forward(const AttentionProblem& problem, const RowLists& rows) {
  with_real_type(problem.dtype, [&]<class T>() { for_lines<T, Pass::forward>(problem, rows); });
}

void forward_on_stored_keys(const AttentionProblem& problem, const RowLists& rows, const StoredKeys& stored) {
  using Forward = Lines<float, Pass::forward>;
  const int64_t count = problem.q.rows, room = Forward::kChunk * (problem.k.width + problem.v.width);
  const int threads = threads_for_lines(problem, rows, problem.head_count, count);
  const Buffer scratch = Buffer::zeros({threads, room}, DType::f32, Device::cpu());
  const int64_t blocks = ceil_div(count, kLinesPerTask);
  cpu::parallel_tasks(problem.head_count * blocks, threads, [&](int64_t task, int thread) {
    Forward lines(problem, rows, task / blocks);
    lines.widen_from(stored, elements<float>(scratch) + thread * room);
    lines.visit(task % blocks * kLinesPerTask, std::min(count, (task % blocks + 1) * kLinesPerTask));
  });
}

void row_backward(const AttentionProblem& problem, const RowLists& rows, const RowLists& columns) {
  with_real_type(problem.dtype, [&]<class T>() {
    if (problem.route.one_pass) return differentiate_heads<T>(problem, rows);
    for_lines<T, Pass::rows>(problem, rows);
    for_lines<T, Pass::columns>(problem, columns);
  });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const RowAttentionKernels RowAttentionKernels::cpu{LACUNA_BEST_TARGET(row_forward),
                                                             LACUNA_BEST_TARGET(row_backward)};

void attend_to_stored_keys(const AttentionProblem& problem, const RowLists& rows, const StoredKeys& stored) {
  LACUNA_BEST(forward_on_stored_keys)(problem, rows, stored);
}

}  // namespace lacuna::detail
#endif
