// Attention entry by entry for narrow heads, as graphs have them. Rows are short there, so a vector's lanes are heads
// rather than entries, and the heads share one pass over a row. Backward goes along the rows and then the columns.

#include <algorithm>
#include <array>

#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/sparse/attention/cpu/narrow_rows.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// These must follow the header above.
#include "lacuna/sparse/attention/cpu/score_lanes.h"
#include "lacuna/sparse/products/cpu/gathered_rows.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

enum class Pass { forward, rows, columns };

using HeadTag = hn::CappedTag<float, 8>;
using ByHead = hn::Vec<HeadTag>;
constexpr int kHeads = hn::MaxLanes(HeadTag());
using Lanes = std::array<float, kHeads>;

HWY_INLINE ByHead same(float x) { return hn::Set(HeadTag(), x); }
HWY_INLINE ByHead load(const float* from) { return hn::LoadU(HeadTag(), from); }
HWY_INLINE Lanes spilled(ByHead x) {
  Lanes lanes;
  hn::StoreU(x, HeadTag(), lanes.data());
  return lanes;
}

template <class ValueOf>
HWY_INLINE ByHead by_head(const ValueOf& value_of) {
  Lanes lanes;
  HWY_UNROLL(8)
  for (int lane = 0; lane < kHeads; ++lane) lanes[lane] = value_of(lane);
  return load(lanes.data());
}

/// One entry's pairs, for the score rule.
struct EntryPairs {
  static constexpr Terms kTerms = Terms::none;

  HWY_INLINE static ByHead all(const Number& number) { return same(number.narrow); }
  HWY_INLINE ByHead biases() const { return sums; }

  ByHead sums;
};

/// The rows of one array in each lane's head.
struct LaneRows {
  LaneRows(const Heads& array, const std::array<Head, kHeads>& heads) : stride(array.row_stride), width(array.width) {
    for (int lane = 0; lane < kHeads && array.data != nullptr; ++lane) starts[lane] = array.row<float>(heads[lane]);
  }

  HWY_INLINE float* operator()(int lane, int64_t row) const { return starts[lane] + row * stride; }

  HWY_INLINE void prefetch(int64_t row) const {
    HWY_UNROLL(8)
    for (int lane = 0; lane < kHeads; ++lane) prefetch_row((*this)(lane, row), width);
  }

  std::array<float*, kHeads> starts{};
  int64_t stride, width;
};

HWY_INLINE ByHead dots(const LaneRows& a, int64_t a_row, const LaneRows& b, int64_t b_row) {
  ByHead sums[kHeads];
  HWY_UNROLL(8)
  for (int lane = 0; lane < kHeads; ++lane) sums[lane] = load(a(lane, a_row)) * load(b(lane, b_row));
  for (int64_t at = kHeads; at < a.width; at += kHeads) {
    HWY_UNROLL(8)
    for (int lane = 0; lane < kHeads; ++lane)
      sums[lane] = hn::MulAdd(load(a(lane, a_row) + at), load(b(lane, b_row) + at), sums[lane]);
  }
  return summed_pairwise<kHeads>(sums);
}

/// The lines of up to kHeads neighbouring heads. Spare lanes repeat the last, and so write the same results again.
template <Pass kPass>
class NarrowLines {
 public:
  NarrowLines(const AttentionProblem& problem, const RowLists& lists, int64_t first_head)
      : p_(problem),
        lists_(lists),
        used_(std::min<int64_t>(kHeads, problem.head_count - first_head)),
        heads_(heads_from(first_head)) {
    const PairTable& bias = p_.rule.entry_bias;
    for (int lane = 0; lane < kHeads; ++lane) {
      first_queries_[lane] = heads_[lane].flat * p_.q.rows;
      if (bias.defined()) biases_[lane] = static_cast<const float*>(bias.data) + bias.start(heads_[lane]);
      bias_grads_[lane] = bias.grad_of<float>(heads_[lane]);
    }
  }

  void visit(int64_t begin, int64_t end) {
    for (own_ = begin; own_ < end; ++own_) {
      if (own_ + 1 < end) prefetch_gathers(own_ + 1);
      kPass == Pass::forward ? forward() : backward();
    }
  }

 private:
  static constexpr bool kByRow = kPass != Pass::columns;
  static constexpr int kChunk = 32;
  using Weights = std::array<Lanes, kChunk>;

  std::array<Head, kHeads> heads_from(int64_t first) const {
    std::array<Head, kHeads> heads{};
    for (int lane = 0; lane < kHeads; ++lane) heads[lane] = p_.head(first + std::min<int64_t>(lane, used_ - 1));
    return heads;
  }

  /// A line is too short to hide its own gathers, so they start during the line before.
  HWY_INLINE void prefetch_gathers(int64_t line) const {
    RowCursor cursor(lists_, line);
    for (int i = 0; i < std::min<int64_t>(kChunk, lists_.length(line)); ++i) {
      const int64_t other = cursor.column(i);
      (kByRow ? k_ : q_).prefetch(other);
      (kByRow ? v_ : out_grad_).prefetch(other);
    }
  }

  void forward() {
    ByHead top = same(-kInfinity<float>), total = same(0);
    for_chunks([&](bool is_last) HWY_ATTR {
      const ByHead previous = top;
      for (int i = 0; i < count_; ++i) {
        const ByHead x = score(i);
        weights_[i] = spilled(x);
        top = larger(top, x);
      }
      const ByHead shift = hn::IfThenZeroElse(top == same(-kInfinity<float>), top);
      ByHead kept = done_ == 0 ? same(0) : exponential(previous - shift), added = same(0);
      for (int i = 0; i < count_; ++i) {
        const ByHead weight = exponential(load(weights_[i].data()) - shift);
        added += weight;
        weights_[i] = spilled(weight * dropout_factors(i));
      }
      total = hn::MulAdd(total, kept, added);
      add_rows(out_, kept, weights_, v_, is_last ? finish(top, total) : same(1));
    });
  }

  HWY_INLINE ByHead finish(ByHead top, ByHead total) const {
    const Lanes tops = spilled(top), totals = spilled(total);
    return by_head([&](int lane) {
      return finish_row(p_.rule, heads_[lane], true, tops[lane], totals[lane], statistics(lane, own_));
    });
  }

  void backward() {
    ByHead top = same(0), inverse = top, delta = top;
    const auto read_query = [&](int64_t query) HWY_ATTR {
      top = by_head([&](int lane) { return statistics(lane, query).top; });
      inverse = by_head([&](int lane) { return statistics(lane, query).inverse; });
      delta = by_head([&](int lane) { return delta_of(lane, query); });
    };
    if constexpr (kByRow) {
      const Lanes products = spilled(dots(out_, own_, out_grad_, own_));
      for (int lane = 0; lane < kHeads; ++lane)
        delta_of(lane, own_) = p_.delta_of(first_queries_[lane] + own_, products[lane]);
      read_query(own_);
    }
    for_chunks([&](bool is_last) HWY_ATTR {
      for (int i = 0; i < count_; ++i) {
        if constexpr (!kByRow) read_query(others_[i]);
        const ByHead probability = exponential(score(i) - top) * inverse, factors = dropout_factors(i);
        slopes_[i] = spilled(score_gradient(probability, factors * dots(out_grad_, query_of(i), v_, key_of(i)), delta));
        if constexpr (!kByRow) weights_[i] = spilled(probability * factors);
        for (int lane = 0; kByRow && bias_grads_[0] != nullptr && lane < used_; ++lane)
          bias_grads_[lane][bias_place(i)] += slopes_[i][lane];
      }
      add_rows(kByRow ? q_grad_ : k_grad_, same(1), slopes_, kByRow ? k_ : q_,
               same(is_last ? p_.rule.scale.narrow : 1));
      if constexpr (!kByRow) add_rows(v_grad_, same(1), weights_, out_grad_, same(1));
    });
  }

  /// Calls body(whether it is the last) for each chunk of the line, and once for a line that is empty.
  template <class Body>
  HWY_INLINE void for_chunks(const Body& body) {
    const auto length = static_cast<int32_t>(lists_.length(own_));
    RowCursor cursor(lists_, own_);
    for (done_ = 0; done_ == 0 || done_ < length; done_ += kChunk) {
      count_ = std::min(kChunk, length - done_);
      for (int i = 0; i < count_; ++i) others_[i] = cursor.column(done_ + i);
      body(done_ + count_ == length);
    }
  }

  /// The own row of `to` becomes factor * (kept * itself + the chunk's weighted rows). The first chunk keeps nothing.
  HWY_INLINE void add_rows(const LaneRows& to, ByHead kept, const Weights& weights, const LaneRows& from,
                           ByHead factor) const {
    const Lanes kept_lanes = spilled(kept), factors = spilled(factor);
    for (int64_t at = 0; at < to.width; at += kHeads) {
      ByHead sums[kHeads];
      HWY_UNROLL(8)
      for (ByHead& sum : sums) sum = same(0);
      for (int i = 0; i < count_; ++i) {
        HWY_UNROLL(8)
        for (int lane = 0; lane < kHeads; ++lane)
          sums[lane] = hn::MulAdd(same(weights[i][lane]), load(from(lane, others_[i]) + at), sums[lane]);
      }
      if (done_ > 0) {
        HWY_UNROLL(8)
        for (int lane = 0; lane < kHeads; ++lane)
          sums[lane] = hn::MulAdd(same(kept_lanes[lane]), load(to(lane, own_) + at), sums[lane]);
      }
      HWY_UNROLL(8)
      for (int lane = 0; lane < kHeads; ++lane)
        hn::StoreU(sums[lane] * same(factors[lane]), HeadTag(), to(lane, own_) + at);
    }
  }

  HWY_INLINE ByHead score(int i) const {
    const ByHead bias =
        biases_[0] == nullptr ? same(0) : by_head([&, at = bias_place(i)](int lane) { return biases_[lane][at]; });
    return score_of(p_.rule, dots(q_, query_of(i), k_, key_of(i)), EntryPairs{bias}).value;
  }

  HWY_INLINE ByHead dropout_factors(int i) const {
    const DropoutMask& mask = p_.dropout;
    if (!mask.drops_any()) return same(1);
    return by_head([&](int lane) {
      return mask.keeps(mask.row_key(first_queries_[lane] + query_of(i)), static_cast<uint32_t>(key_of(i)))
                 ? static_cast<float>(mask.scale)
                 : 0;
    });
  }

  HWY_INLINE ByHead exponential(ByHead below_top) const {
    return exp_nonpositive(below_top * same(p_.rule.unit.narrow));
  }

  int64_t query_of(int i) const { return kByRow ? own_ : others_[i]; }
  int64_t key_of(int i) const { return kByRow ? others_[i] : own_; }
  int64_t bias_place(int i) const {
    return p_.rule.entry_bias.place(0, lists_.entry_number(lists_.offsets[own_] + done_ + i));
  }
  Statistics<float>& statistics(int lane, int64_t query) const {
    return static_cast<Statistics<float>*>(p_.statistics)[first_queries_[lane] + query];
  }
  float& delta_of(int lane, int64_t query) const {
    return static_cast<float*>(p_.deltas)[first_queries_[lane] + query];
  }

  const AttentionProblem& p_;
  const RowLists lists_;
  const int64_t used_;
  const std::array<Head, kHeads> heads_;
  const LaneRows q_{p_.q, heads_}, k_{p_.k, heads_}, v_{p_.v, heads_}, out_{p_.out, heads_},
      out_grad_{p_.out_grad, heads_}, q_grad_{p_.q_grad, heads_}, k_grad_{p_.k_grad, heads_},
      v_grad_{p_.v_grad, heads_};
  std::array<int64_t, kHeads> first_queries_{};
  std::array<const float*, kHeads> biases_{};
  std::array<float*, kHeads> bias_grads_{};

  int64_t own_ = 0;
  int done_ = 0, count_ = 0;
  std::array<int32_t, kChunk> others_{};
  alignas(32) Weights weights_{}, slopes_{};
};

/// Threads share out the lines, so each entry's gradient of a bias has one writer.
template <Pass kPass>
void for_lines(const AttentionProblem& problem, const RowLists& lists) {
  constexpr int64_t kLinesPerTask = 256;
  const int64_t count = kPass == Pass::columns ? problem.k.rows : problem.q.rows;
  const int threads = cpu::threads_for(problem.head_count * std::max(count, lists.offsets[count]), problem.q.width);
  const int64_t sets = ceil_div(problem.head_count, kHeads), blocks = ceil_div(count, kLinesPerTask),
                in_turn = kPass == Pass::rows && problem.rule.entry_bias.grad != nullptr ? sets : 1;
  cpu::parallel_tasks(sets / in_turn * blocks, threads, [&](int64_t task, int /*thread*/) {
    const int64_t begin = task % blocks * kLinesPerTask;
    for (int64_t set = task / blocks; set < task / blocks + in_turn; ++set)
      NarrowLines<kPass>(problem, lists, set * kHeads).visit(begin, std::min(count, begin + kLinesPerTask));
  });
}

void narrow_forward(const AttentionProblem& problem, const RowLists& rows) { for_lines<Pass::forward>(problem, rows); }

void narrow_backward(const AttentionProblem& problem, const RowLists& rows, const RowLists& columns) {
  for_lines<Pass::rows>(problem, rows);
  for_lines<Pass::columns>(problem, columns);
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const RowAttentionKernels RowAttentionKernels::narrow_on_cpu{LACUNA_BEST_TARGET(narrow_forward),
                                                                       LACUNA_BEST_TARGET(narrow_backward)};

}  // namespace lacuna::detail
#endif
