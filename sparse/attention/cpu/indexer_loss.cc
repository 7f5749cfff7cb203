// The indexer's loss, a token at a time. Its keys are read where they lie, and their products lie across the lanes.

#include "lacuna/sparse/attention/kernels/indexer_loss.h"

#include <algorithm>
#include <cmath>

#include "lacuna/sparse/attention/kernels/statistics.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/sparse/attention/cpu/indexer_loss.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// This must follow the header above.
#include "lacuna/sparse/products/cpu/gathered_rows.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

/// One thread's work. It closes up the padding of each list.
template <class T>
class Tokens {
 public:
  explicit Tokens(const IndexerLossProblem& problem)
      : p_(problem),
        slots_(round_up(problem.listed, kLanes<T>)),
        rows_(slots_.size()),
        products_(slots_.size()),
        targets_(slots_.size()),
        scores_(slots_.size()) {}

  void forward(int64_t token) {
    take(token);
    T* slopes = static_cast<T*>(p_.slopes) + token * p_.listed;
    T& loss = static_cast<T*>(p_.losses)[token] = 0;
    std::fill_n(slopes, p_.listed, 0);
    if (count_ == 0) return;
    std::fill_n(targets_.begin(), count_, 0), std::fill_n(scores_.begin(), count_, 0);
    for (int64_t head = 0, group = p_.q.heads / p_.k.heads; head < p_.q.heads; ++head) {
      if (head % group == 0) point_at(p_.k, head / group);
      multiply(p_.q, head);
      const T total = exponentiate(products_.data(), static_cast<T>(p_.scale)).second;
      if (total != 0) add_to(targets_.data(), 1 / (total * static_cast<T>(p_.q.heads)));
    }
    point_at(p_.index_k, 0);
    for (int64_t head = 0; head < p_.index_q.heads; ++head) {
      multiply(p_.index_q, head);
      for_spans<T>(count_, [&](auto span) HWY_ATTR {
        const Vec<T> x = span.load(products_.data());
        span.store(products_.data(), hn::IfThenZeroElse(x < splat<T>(0), x));
      });
      add_to(scores_.data(), weight(token, head));
    }
    const auto [top, total] = exponentiate(scores_.data(), 1);
    Vec<T> sums = splat<T>(0);
    for_spans<T>(count_, [&, shift = splat(top), log_total = splat(std::log(total))](auto span) HWY_ATTR {
      const Vec<T> target = span.load(targets_.data()), guess = span.load(scores_.data()) - shift - log_total;
      sums += hn::IfThenZeroElse(target == splat<T>(0), target * (hn::Log(Tag<T>(), target) - guess));
    });
    loss = sum_lanes(sums);
    for (int64_t i = 0; i < count_; ++i) slopes[slots_[i]] = products_[i] / total - targets_[i];
  }

  void backward(int64_t token, T* key_grads) {
    take(token);
    const int64_t width = p_.index_k.width;
    const T upstream = static_cast<const T*>(p_.upstream)[token],
            *slopes = static_cast<T*>(p_.slopes) + token * p_.listed;
    point_at(p_.index_k, 0);
    for (int64_t head = 0; head < p_.index_q.heads; ++head) {
      multiply(p_.index_q, head);
      for (int64_t i = 0; i < count_; ++i)
        products_[i] = slopes[slots_[i]] * upstream * static_cast<T>(products_[i] > 0);
      T* passed = static_cast<T*>(p_.passed_keys) + (token * p_.index_q.heads + head) * width;
      std::fill_n(passed, width, 0);
      add_rows<T>(passed, 1, products_.data(), rows_.data(), static_cast<int>(count_), width);
      const T *query = row_of(p_.index_q, head, query_), factor = weight(token, head);
      for (int64_t i = 0; i < count_; ++i)
        add_scaled(key_grads + (batch_ * p_.index_k.rows + list_[slots_[i]]) * width, factor * products_[i], query,
                   width);
    }
  }

 private:
  const T* row_of(const Heads& array, int64_t head, int64_t row) const {
    return array.row<T>({0, batch_, head, head}, row);
  }
  T weight(int64_t token, int64_t head) const {
    return static_cast<const T*>(p_.weights)[token * p_.index_q.heads + head];
  }

  void take(int64_t token) {
    batch_ = token / p_.index_q.rows, query_ = token % p_.index_q.rows, list_ = p_.lists + token * p_.listed,
    count_ = 0;
    for (int64_t slot = 0; slot < p_.listed; ++slot) {
      if (list_[slot] >= 0) slots_[count_++] = slot;
    }
  }

  void point_at(const Heads& keys, int64_t head) {
    const T* first = row_of(keys, head, 0);
    for (int64_t i = 0; i < round_up(count_, kLanes<T>); ++i)
      rows_[i] = first + list_[slots_[std::min(i, count_ - 1)]] * keys.row_stride;
  }

  void multiply(const Heads& queries, int64_t head) {
    for (int64_t i = 0; i < count_; i += kLanes<T>)
      hn::StoreU(dot_rows(row_of(queries, head, query_), &rows_[i], queries.width), Tag<T>(), &products_[i]);
  }

  /// Leaves the exponentials in products_, and returns what they are relative to, and their total.
  std::pair<T, T> exponentiate(const T* values, T scale) {
    Vec<T> tops = splat(-kInfinity<T>), totals = splat<T>(0);
    for_spans<T>(count_, [&](auto span) HWY_ATTR { tops = larger(tops, span.load(values, -kInfinity<T>)); });
    const T top = finite_top(hn::ReduceMax(Tag<T>(), tops));
    for_spans<T>(count_, [&](auto span) HWY_ATTR {
      const Vec<T> terms = exp_nonpositive((span.load(values, -kInfinity<T>) - splat(top)) * splat(scale));
      span.store(products_.data(), terms);
      totals += terms;
    });
    return {top, sum_lanes(totals)};
  }

  void add_to(T* sums, T factor) const {
    for_spans<T>(count_, [&](auto span) HWY_ATTR {
      span.store(sums, hn::MulAdd(span.load(products_.data()), splat(factor), span.load(sums)));
    });
  }

  const IndexerLossProblem& p_;
  std::vector<int64_t> slots_;
  std::vector<const T*> rows_;
  std::vector<T> products_, targets_, scores_;
  const int64_t* list_ = nullptr;
  int64_t batch_ = 0, query_ = 0, count_ = 0;
};

/// Later tokens have longer lists, so the parts take turns.
template <class T>
void for_tokens(const IndexerLossProblem& p, int parts, bool is_backward) {
  constexpr int64_t kTurn = 16;
  const int64_t count = p.index_q.batch * p.index_q.rows;
  cpu::parallel_tasks(parts, parts, [&](int64_t part, int /*thread*/) {
    Tokens<T> tokens(p);
    for (int64_t first = part * kTurn; first < count; first += parts * kTurn) {
      for (int64_t token = first; token < std::min(count, first + kTurn); ++token) {
        is_backward ? tokens.backward(token, static_cast<T*>(p.key_grads) + part * count * p.index_k.width)
                    : tokens.forward(token);
      }
    }
  });
}

void find_losses(const IndexerLossProblem& p) {
  const int parts = cpu::threads_for(p.q.batch * p.q.rows, p.listed * p.q.heads * p.q.width / 8);
  (p.dtype == DType::f64 ? for_tokens<double> : for_tokens<float>)(p, parts, false);
}

void differentiate_losses(const IndexerLossProblem& p) {
  (p.dtype == DType::f64 ? for_tokens<double> : for_tokens<float>)(p, p.copies, true);
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const IndexerLossKernels IndexerLossKernels::cpu{LACUNA_BEST_TARGET(find_losses),
                                                           LACUNA_BEST_TARGET(differentiate_losses)};

}  // namespace lacuna::detail
#endif
