// Attention entry by entry. Backward goes along the rows for q's gradient and then along the columns for the others,
// so that each thread writes only lines of its own.

#include <algorithm>
#include <array>
#include <cmath>

#include "lacuna/sparse/detail/attention_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lacuna/sparse/cpu/row_attention.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// This must follow the header above.
#include "lacuna/sparse/cpu/gathered_rows.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

/// One head's rows or columns, a chunk of entries at a time. "Own" is the line's query or key, and "other" an entry's.
template <class T, Along kAlong>
class Lines {
 public:
  static constexpr bool kByRow = kAlong == Along::rows;

  Lines(const AttentionProblem& problem, const RowLists& lists, int64_t flat_head, T* deltas)
      : p_(problem),
        lists_(lists),
        head_(problem.head(flat_head)),
        first_line_(problem.pattern_matrix(flat_head) * (kByRow ? problem.q.rows : problem.k.rows)),
        first_query_(flat_head * problem.q.rows),
        bias_start_(problem.bias.start(head_)),
        entry_bias_start_(problem.entry_bias.start(head_)),
        key_bias_start_(problem.key_bias.start(head_)),
        statistics_(static_cast<T*>(problem.statistics)),
        deltas_(deltas) {}

  void forward(int64_t query) {
    T* out = p_.out.row<T>(head_, query);
    std::fill_n(out, p_.out.width, 0);
    T top = -kInfinity<T>, shift = 0, total = 0;
    for_chunks(query, [&] {
      const T previous = top;
      for (int i = 0; i < count_; ++i) top = std::max(top, scores_[i]);
      shift = top == -kInfinity<T> ? 0 : top;
      const T kept = previous == -kInfinity<T> ? 0 : std::exp(previous - shift);
      for (int i = 0; i < count_; ++i) scores_[i] -= shift;
      exponentiate();
      total *= kept;
      for (int i = 0; i < count_; ++i) {
        total += scores_[i];
        scores_[i] *= dropout_factor(query, others_[i]);
      }
      add_rows(out, kept, scores_.data(), seconds_.data(), count_, p_.v.width);
    });
    const T inverse = total == 0 ? 0 : 1 / total;
    add_rows<T>(out, inverse, nullptr, nullptr, 0, p_.v.width);
    statistics_[2 * (first_query_ + query)] = shift;
    statistics_[2 * (first_query_ + query) + 1] = inverse;
  }

  void backward(int64_t own) {
    const T* own_second = (kByRow ? p_.out_grad : p_.v).template row<T>(head_, own);
    T* first_grad = (kByRow ? p_.q_grad : p_.k_grad).template row<T>(head_, own);
    T* v_grad = kByRow ? nullptr : p_.v_grad.row<T>(head_, own);
    std::fill_n(first_grad, p_.q.width, 0);
    if constexpr (kByRow) {
      const T* out = p_.out.row<T>(head_, own);
      dot_rows(deltas_ + first_query_ + own, own_second, &out, 1, p_.v.width);
    } else {
      std::fill_n(v_grad, p_.v.width, 0);
    }
    for_chunks(own, [&] {
      for (int i = 0; i < count_; ++i) scores_[i] -= statistics_[2 * (first_query_ + query_of(own, i))];
      exponentiate();
      dot_rows(slopes_.data(), own_second, seconds_.data(), count_, p_.v.width);
      for (int i = 0; i < count_; ++i) {
        const int64_t row = first_query_ + query_of(own, i);
        const T probability = scores_[i] * statistics_[2 * row + 1],
                factor = dropout_factor(query_of(own, i), key_of(own, i));
        const T score_grad = probability * (factor * slopes_[i] - deltas_[row]);
        if constexpr (!kByRow) add_to_bias_gradients(own, i, score_grad);
        scores_[i] = probability * factor;
        slopes_[i] = score_grad * static_cast<T>(p_.scale);
      }
      add_rows<T>(first_grad, 1, slopes_.data(), firsts_.data(), count_, p_.q.width);
      if constexpr (!kByRow) add_rows<T>(v_grad, 1, scores_.data(), seconds_.data(), count_, p_.v.width);
    });
  }

 private:
  static constexpr int kChunk = 32;

  int64_t query_of(int64_t own, int i) const { return kByRow ? own : others_[i]; }
  int64_t key_of(int64_t own, int i) const { return kByRow ? others_[i] : own; }
  int64_t bias_offset(int64_t own, int i) const {
    return bias_start_ + query_of(own, i) * p_.bias.row_stride + key_of(own, i) * p_.bias.column_stride;
  }
  int64_t entry_bias_offset(int i) const {
    return entry_bias_start_ + lists_.entry_number(position_ + i) * p_.entry_bias.column_stride;
  }

  T dropout_factor(int64_t query, int64_t key) const {
    const DropoutMask& mask = p_.dropout;
    if (!mask.drops_any()) return 1;
    return mask.keeps(mask.row_key(first_query_ + query), static_cast<std::uint32_t>(key)) ? static_cast<T>(mask.scale)
                                                                                           : 0;
  }

  void add_to_bias_gradients(int64_t own, int i, T score_grad) const {
    if (p_.bias.grad != nullptr) static_cast<T*>(p_.bias.grad)[bias_offset(own, i)] += score_grad;
    if (p_.key_bias.grad != nullptr) static_cast<T*>(p_.key_bias.grad)[key_bias_start_ + own] += score_grad;
    if (p_.entry_bias.grad != nullptr) static_cast<T*>(p_.entry_bias.grad)[entry_bias_offset(i)] += score_grad;
  }

  void exponentiate() {
    for_spans<T>(count_,
                 [&](auto span) HWY_ATTR { span.store(scores_.data(), exp_nonpositive(span.load(scores_.data()))); });
  }

  /// Finds each chunk's rows and scores, then calls `body`.
  template <class Body>
  void for_chunks(int64_t own, const Body& body) {
    const Heads &first = kByRow ? p_.k : p_.q, &second = kByRow ? p_.v : p_.out_grad;
    const T *first_rows = first.row<T>(head_), *second_rows = second.row<T>(head_);
    const int64_t line = first_line_ + own, end = lists_.offsets[line + 1];
    RowCursor cursor(lists_, line);
    for (position_ = lists_.offsets[line]; position_ < end; position_ += kChunk) {
      count_ = static_cast<int>(std::min<int64_t>(kChunk, end - position_));
      for (int i = 0; i < count_; ++i) {
        others_[i] = cursor.column(static_cast<std::int32_t>(position_ - lists_.offsets[line] + i));
        prefetch_row(firsts_[i] = first_rows + others_[i] * first.row_stride, first.width);
        prefetch_row(seconds_[i] = second_rows + others_[i] * second.row_stride, second.width);
      }
      find_scores(own);
      body();
    }
  }

  /// Every pass must find the same bits, since a score of -1e9 has its maximum subtracted: hence the explicit MulAdd.
  void find_scores(int64_t own) {
    dot_rows(scores_.data(), (kByRow ? p_.q : p_.k).template row<T>(head_, own), firsts_.data(), count_, p_.q.width);
    const T *bias = static_cast<const T*>(p_.bias.data), *entry_bias = static_cast<const T*>(p_.entry_bias.data);
    const T* key_bias = static_cast<const T*>(p_.key_bias.data);
    for (int i = 0; i < count_ && (bias != nullptr || entry_bias != nullptr || key_bias != nullptr); ++i) {
      biases_[i] = (bias == nullptr ? 0 : bias[bias_offset(own, i)]) +
                   (entry_bias == nullptr ? 0 : entry_bias[entry_bias_offset(i)]);
      if (key_bias != nullptr) biases_[i] += key_bias[key_bias_start_ + key_of(own, i) * p_.key_bias.column_stride];
    }
    for_spans<T>(count_, [&](auto span) HWY_ATTR {
      span.store(scores_.data(),
                 hn::MulAdd(span.load(scores_.data()), splat(static_cast<T>(p_.scale)), span.load(biases_.data())));
    });
  }

  const AttentionProblem& p_;
  const RowLists& lists_;
  Head head_;
  int64_t first_line_, first_query_, bias_start_, entry_bias_start_, key_bias_start_;
  T* statistics_;  // Each row's maximum, and 1 / sum.
  T* deltas_;

  int64_t position_ = 0;
  int count_ = 0;
  std::array<std::int32_t, kChunk> others_{};
  std::array<const T*, kChunk> firsts_{}, seconds_{};  // Rows of k and v, or of q and out_grad.
  alignas(64) std::array<T, kChunk> scores_{}, slopes_{}, biases_{};
};

template <class T, Along kAlong, auto kVisit>
void for_lines(const AttentionProblem& problem, const RowLists& lists, T* deltas) {
  constexpr int64_t kLinesPerTask = 64;
  const int64_t count = kAlong == Along::rows ? problem.q.rows : problem.k.rows,
                blocks = ceil_div(count, kLinesPerTask);
  // Heads that add to one bias gradient go to the same task.
  const int64_t heads_per_task = kAlong == Along::columns && problem.heads_share_a_gradient() ? problem.head_count : 1;
  const int threads = cpu::threads_for(problem.head_count * std::max(count, lists.offsets[count]), problem.q.width);
  cpu::parallel_tasks(problem.head_count / heads_per_task * blocks, threads, [&](int64_t task, int /*thread*/) {
    const int64_t begin = task % blocks * kLinesPerTask, end = std::min(count, begin + kLinesPerTask);
    for (int64_t head = 0; head < heads_per_task; ++head) {
      Lines<T, kAlong> lines(problem, lists, task / blocks + head, deltas);
      for (int64_t line = begin; line < end; ++line) (lines.*kVisit)(line);
    }
  });
}

void row_forward(const AttentionProblem& problem, const RowLists& rows) {
  with_real_type(problem.dtype, [&]<class T>() {
    for_lines<T, Along::rows, &Lines<T, Along::rows>::forward>(problem, rows, nullptr);
  });
}

void row_backward(const AttentionProblem& problem, const RowLists& rows, const RowLists& columns) {
  const Tensor deltas = empty({problem.head_count, problem.q.rows}, problem.dtype);
  with_real_type(problem.dtype, [&]<class T>() {
    for_lines<T, Along::rows, &Lines<T, Along::rows>::backward>(problem, rows, deltas.data<T>());
    for_lines<T, Along::columns, &Lines<T, Along::columns>::backward>(problem, columns, deltas.data<T>());
  });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

HWY_EXPORT(row_forward);
HWY_EXPORT(row_backward);
constinit const RowAttentionKernels RowAttentionKernels::cpu{LACUNA_BEST_TARGET(row_forward),
                                                             LACUNA_BEST_TARGET(row_backward)};

}  // namespace lacuna::detail
#endif
