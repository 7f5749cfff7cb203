// Attention where each query has a few keys here and there, in float32. It goes query by query, with the heads that
// share those keys as the rows of its products, and gathers the keys into tiles.

#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <utility>

#include "lacuna/sparse/attention/kernels/selections.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/sparse/attention/cpu/listed_keys.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// These must follow the header above.
#include "lacuna/ops/cpu/small_matrices.h"
#include "lacuna/sparse/attention/cpu/long_sums.h"
#include "lacuna/sparse/products/cpu/gathered_rows.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

using Floats = Vec<float>;
using Product = SmallProduct<float>;
constexpr int64_t kKeys = 64, kTurn = 16;

/// The work on one fold of heads. Until a query's forward ends, its statistics are its top and its total.
class Lister {
 public:
  static int64_t scratch_for(const AttentionProblem& p) {
    return kKeys * (2 * std::max(p.q.width, p.v.width) + 2 * int64_t{p.route.folds}) + round_up(p.route.folds, 16);
  }

  /// `marks` has a place for each block.
  Lister(const AttentionProblem& problem, const Selected& selected, int64_t unit, float* scratch, int32_t* marks)
      : p_(problem),
        selected_(selected),
        heads_(problem.route.folds),
        head_(problem.head(unit * heads_)),
        matrix_(problem.pattern_matrix(head_.flat)),
        gathered_(scratch),
        across_(gathered_ + kKeys * std::max(p_.q.width, p_.v.width)),
        scores_(across_ + kKeys * std::max(p_.q.width, p_.v.width)),
        slopes_(scores_ + kKeys * heads_),
        deltas_(slopes_ + kKeys * heads_),
        marks_(marks) {
    std::fill_n(marks, selected.block_count, -1);
  }

  void forward(int64_t query) {
    query_ = query;
    for (int64_t i = 0; i < heads_; ++i)
      statistics(i) = {-kInfinity<float>, 0}, std::fill_n(row(p_.out, i), p_.v.width, 0);
    const Floats unit = splat(p_.rule.unit.narrow);
    for_tiles(0, 1, [&] {
      multiply(scores_, p_.q, p_.k);
      for (int64_t i = 0; i < heads_; ++i) {
        float* scores = scores_ + i * kKeys;
        Statistics<float>& sums = statistics(i);
        Floats tops = splat(sums.top), totals = splat(0.0F);
        for_spans<float>(count_,
                         [&](auto span) HWY_ATTR { tops = larger(tops, span.load(scores, -kInfinity<float>)); });
        const float top = hn::ReduceMax(Tag<float>(), tops);
        const Floats shift = splat(finite_top(top));
        for_spans<float>(count_, [&](auto span) HWY_ATTR {
          const Floats weights = exp_nonpositive((span.load(scores, -kInfinity<float>) - shift) * unit);
          span.store(scores, weights);
          totals += weights;
        });
        const float kept = hn::GetLane(exp_nonpositive((splat(sums.top) - shift) * unit));
        sums = {top, sums.inverse * kept + sum_lanes(totals)};
        if (kept != 1) add_rows<float>(row(p_.out, i), kept, nullptr, nullptr, 0, p_.v.width);
      }
      gather(p_.v);
      add_mix(p_.out, scores_);
    });
    for (int64_t i = 0; i < heads_; ++i) {
      const Statistics<float> sums = statistics(i);
      const float factor = finish_row(p_.rule, p_.head(head_.flat + i), true, sums.top, sums.inverse, statistics(i));
      add_rows<float>(row(p_.out, i), factor, nullptr, nullptr, 0, p_.v.width);
    }
  }

  /// Adds to the gradients, for the blocks that leave this remainder.
  void backward(int64_t query, bool is_first, int64_t remainder, int64_t modulus) {
    query_ = query;
    for (int64_t i = 0; i < heads_; ++i) {
      const int64_t number = (head_.flat + i) * p_.q.rows + query;
      float& delta = static_cast<float*>(p_.deltas)[number];
      if (is_first) {
        Floats sums = splat(0.0F);
        for_spans<float>(p_.v.width, [&](auto span) HWY_ATTR {
          sums = hn::MulAdd(span.load(row(p_.out, i)), span.load(row(p_.out_grad, i)), sums);
        });
        delta = p_.delta_of(number, sum_lanes(sums));
        std::fill_n(row(p_.q_grad, i), p_.q.width, 0);
      }
      deltas_[i] = delta;
    }
    const Floats unit = splat(p_.rule.unit.narrow), scale = splat(p_.rule.scale.narrow);
    for_tiles(remainder, modulus, [&] {
      multiply(slopes_, p_.out_grad, p_.v), multiply(scores_, p_.q, p_.k);
      for (int64_t i = 0; i < heads_; ++i) {
        const Statistics<float> saved = statistics(i);
        for_spans<float>(count_, [&, weights = scores_ + i * kKeys, slopes = slopes_ + i * kKeys](auto span) HWY_ATTR {
          const Floats weight =
              exp_nonpositive((span.load(weights, saved.top) - splat(saved.top)) * unit) * splat(saved.inverse);
          span.store(weights, weight);
          span.store(slopes, weight * (span.load(slopes) - splat(deltas_[i])) * scale);
        });
      }
      add_mix(p_.q_grad, slopes_);
      add_to_keys(p_.k_grad, slopes_, p_.q), add_to_keys(p_.v_grad, scores_, p_.out_grad);
    });
  }

 private:
  float* row(const Heads& array, int64_t head) const {
    return array.row<float>(head_, query_) + head * array.head_stride;
  }
  Statistics<float>& statistics(int64_t head) const {
    return p_.statistics_of<float>(head_)[head * p_.q.rows + query_];
  }

  template <class Body>
  void for_tiles(int64_t remainder, int64_t modulus, const Body& body) {
    const int64_t end = selected_.range(matrix_, query_).end, size = selected_.block_size;
    const int64_t* list = selected_.given + (matrix_ * selected_.lists + query_ / selected_.queries) * selected_.listed;
    count_ = 0;
    for (const int64_t block : std::span(list, selected_.listed)) {
      if (block < 0 || static_cast<uint32_t>(block) % static_cast<uint32_t>(modulus) != remainder ||
          std::exchange(marks_[block], static_cast<int32_t>(query_)) == query_)
        continue;
      for (int64_t key = block * size; key < std::min(end, (block + 1) * size); ++key) {
        keys_[count_++] = key;
        if (count_ == kKeys) body(), count_ = 0;
      }
    }
    if (count_ > 0) body();
  }

  void gather(const Heads& from) const {
    const float* first = from.row<float>(head_);
    for (int64_t i = 0; i < count_; ++i) {
      for_spans<float>(from.width, [to = gathered_ + i * from.width, own = first + keys_[i] * from.row_stride](
                                       auto span) HWY_ATTR { span.store(to, span.load(own)); });
    }
  }

  /// It leaves the keys' rows gathered. Columns past the last key get whatever was there.
  void multiply(float* products, const Heads& queries, const Heads& keys) const {
    const int64_t columns = round_up(count_, 16);
    gather(keys);
    transpose_matrix(across_, gathered_, keys.width, columns, keys.width);
    Product{products, kKeys, row(queries, 0), queries.head_stride, 1, across_, columns, heads_, keys.width, columns}
        .assign();
  }

  /// Adds the tile times the gathered rows.
  void add_mix(const Heads& to, const float* tile) const {
    Product{row(to, 0), to.head_stride, tile, kKeys, 1, gathered_, to.width, heads_, count_, to.width}.add();
  }

  void add_to_keys(const Heads& gradient, const float* tile, const Heads& rows) const {
    const int64_t width = gradient.width;
    Product{across_, width, tile, 1, kKeys, row(rows, 0), rows.head_stride, count_, heads_, width}.assign();
    float* first = gradient.row<float>({0, head_.batch, head_.query / heads_, head_.key});
    for (int64_t i = 0; i < count_; ++i)
      add_earlier(across_ + i * width, first + keys_[i] * gradient.row_stride, width);
  }

  const AttentionProblem& p_;
  const Selected& selected_;
  const int64_t heads_;
  const Head head_;
  const int64_t matrix_;
  float *const gathered_, *const across_, *const scores_, *const slopes_, *const deltas_;
  int32_t* const marks_;  // The last query that took each block, so that a repeat counts once.

  // The tile in hand.
  int64_t query_ = 0, count_ = 0;
  std::array<int64_t, kKeys> keys_{};
};

/// The parts of a fold take turns at its queries. In backward, each round gives each part another set of the blocks, so
/// that no two add to the same key.
void attend_by_lists(const AttentionProblem& p, const Selected& selected, bool is_backward) {
  const int64_t units = p.head_count / p.route.folds;
  const int threads =
      cpu::threads_for(units * p.q.rows, selected.listed * selected.block_size * p.route.folds * p.q.width / 8);
  const int64_t parts = units >= int64_t{4} * threads ? 1 : threads / std::gcd<int64_t>(threads, units);
  const Buffer scratch = Buffer::zeros({threads, Lister::scratch_for(p)}, DType::f32, Device::cpu());
  const Buffer marks({threads, round_up(selected.block_count, 16)}, DType::i32, Device::cpu());
  for (int64_t round = 0; round < (is_backward ? parts : 1); ++round) {
    cpu::parallel_tasks(units * parts, threads, [&](int64_t task, int thread) {
      Lister lister(p, selected, task / parts, elements<float>(scratch) + thread * scratch.size(1),
                    elements<int32_t>(marks) + thread * marks.size(1));
      for (int64_t first = task % parts * kTurn; first < p.q.rows; first += parts * kTurn) {
        for (int64_t query = first; query < std::min(p.q.rows, first + kTurn); ++query)
          is_backward ? lister.backward(query, round == 0, (task + round) % parts, parts) : lister.forward(query);
      }
    });
  }
}

void listed_forward(const AttentionProblem& p, const Selected& selected) { attend_by_lists(p, selected, false); }
void listed_backward(const AttentionProblem& p, const Selected& selected) { attend_by_lists(p, selected, true); }

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const SelectionKernels SelectionKernels::listed_on_cpu{LACUNA_BEST_TARGET(listed_forward),
                                                                 LACUNA_BEST_TARGET(listed_backward)};

}  // namespace lacuna::detail
#endif
