#pragma once

#include <cmath>

#include "lacuna/sparse/quadtree/kernels.h"
#include "lacuna/tensor/detail/portable.h"

// The work of one query of one head, written once for a Team: a thread on the CPU, and a warp on a GPU. A Team has:
//   for_each(count, body)    shares out body(i), and then waits for all
//   sum(x), max(x), min(x)   combine the members' values
//   dot(a, b, width)         by one member
//   weighted_sum(out, width, count, weight(i), row(i)), add_scaled(out, factor, row, width)    by all together
//   add(place, x)            by one member, where other teams may add too
//   has(index, size, op)     checks an index

#ifdef __CUDACC__
#define LACUNA_TASK __device__
#else
#define LACUNA_TASK
#endif

namespace lacuna::detail {

template <class T, class Team>
LACUNA_TASK void multiply_listed(const ListedProduct& p, const Team& team, int64_t batch, int64_t query, int64_t head) {
  const int64_t flat = batch * p.query_count + query;
  const int64_t* index = p.index + (p.siblings_share_index ? flat / p.siblings : flat) * p.candidates * p.heads + head;
  T* own = static_cast<T*>(p.queries) + (flat * p.heads + head) * p.width;
  const auto weight = [&](int64_t c) -> T& {
    return static_cast<T*>(p.weights)[(flat * p.candidates + c) * p.heads + head];
  };
  const auto exists = [&](int64_t c) { return team.has(index[c * p.heads], p.keys, p.op); };
  const auto row = [&](int64_t c) {
    return static_cast<T*>(p.table) +
           ((batch * p.keys + (exists(c) ? index[c * p.heads] : 0)) * p.heads + head) * p.width;
  };
  const auto checked_weight = [&](int64_t c) { return exists(c) ? weight(c) : 0; };
  if (p.result == ListedProduct::Result::weights) {
    team.for_each(p.candidates, [&](int64_t c) { weight(c) = exists(c) ? team.dot(own, row(c), p.width) : 0; });
  } else if (p.result == ListedProduct::Result::queries) {
    team.weighted_sum(own, p.width, p.candidates, checked_weight, row);
  } else {
    for (int64_t c = 0; c < p.candidates; ++c) team.add_scaled(row(c), checked_weight(c), own, p.width);
  }
}

template <class T, class Team>
class QuadTreeTask {
 public:
  LACUNA_TASK QuadTreeTask(const QuadTreeProblem& problem, const Team& team, int64_t batch, int64_t query, int64_t head)
      : p_(problem),
        team_(team),
        batch_(batch),
        head_(head),
        y_(query / problem.query_grid.columns),
        x_(query % problem.query_grid.columns),
        own_((batch * problem.query_grid.rows * problem.query_grid.columns + query) * problem.heads + head),
        parent_((((batch * (problem.query_grid.rows / 2) + y_ / 2) * (problem.query_grid.columns / 2) + x_ / 2) *
                     problem.heads +
                 head) *
                (problem.candidates / 4)),
        in_fours_(problem.splits_weight && problem.parent_tokens != nullptr),
        probabilities_(by_query(problem.probabilities, problem.candidates)) {}

  LACUNA_TASK void forward() const {
    team_.for_each(p_.candidates, [&](int64_t c) {
      probabilities_[c] =
          static_cast<T>(p_.scale) * team_.dot(by_query(p_.q, p_.width), by_key(p_.k, c, p_.width), p_.width) +
          (p_.bias == nullptr ? 0 : static_cast<const T*>(p_.bias)[bias_offset(c, head_)]);
    });
    if (in_fours_)
      team_.for_each(p_.candidates / 4, [&](int64_t group) { softmax_of_four(probabilities_ + 4 * group); });
    else
      softmax();
    keep_best();
    team_.weighted_sum(
        by_query(p_.message, p_.value_width), p_.value_width, p_.candidates,
        [&](int64_t c) { return message_weight(c); }, [&](int64_t c) { return by_key(p_.v, c, p_.value_width); });
  }

  /// Finds the gradients of the scores, the query and the parent's weights.
  LACUNA_TASK void backward() const {
    const T* message_grad = by_query(p_.message_grad, p_.value_width);
    T* grads = by_query(p_.score_grads, p_.candidates);
    // First the gradient of each candidate's weight: from the message, or from the next level if it was passed on.
    team_.for_each(p_.candidates, [&](int64_t c) {
      grads[c] = team_.dot(message_grad, by_key(p_.v, c, p_.value_width), p_.value_width);
    });
    team_.for_each(p_.splits_weight ? p_.kept : 0,
                   [&](int64_t j) { grads[p_.slots[own_ * p_.kept + j]] = by_query(p_.weights_grad, p_.kept)[j]; });
    if (in_fours_) {
      team_.for_each(p_.candidates / 4, [&](int64_t group) {
        T mean = 0;
        for (int64_t c = 4 * group; c < 4 * group + 4; ++c) mean += grads[c] * std::abs(probabilities_[c]);
        by_query(p_.parent_weights_grad, p_.candidates / 4)[group] = mean;
        for (int64_t c = 4 * group; c < 4 * group + 4; ++c) grads[c] = weight(c) * (grads[c] - mean);
      });
    } else {
      T part = 0;
      team_.for_each(p_.candidates, [&](int64_t c) { part += grads[c] * weight(c); });
      const T mean = team_.sum(part);
      team_.for_each(p_.candidates, [&](int64_t c) { grads[c] = weight(c) * (grads[c] - mean); });
    }

    team_.weighted_sum(
        by_query(p_.q_grad, p_.width), p_.width, p_.candidates,
        [&](int64_t c) { return static_cast<T>(p_.scale) * grads[c]; },
        [&](int64_t c) { return by_key(p_.k, c, p_.width); });
  }

  /// After that, adds to the gradients of the keys, the values and the bias.
  LACUNA_TASK void scatter() const {
    const T *message_grad = by_query(p_.message_grad, p_.value_width), *grads = by_query(p_.score_grads, p_.candidates);
    for (int64_t c = 0; c < p_.candidates; ++c) {
      team_.add_scaled(by_key(p_.k_grad, c, p_.width), static_cast<T>(p_.scale) * grads[c], by_query(p_.q, p_.width),
                       p_.width);
      team_.add_scaled(by_key(p_.v_grad, c, p_.value_width), message_weight(c), message_grad, p_.value_width);
    }
    // By one member, since several candidates can share the table's edge.
    team_.for_each(p_.bias_grad == nullptr ? 0 : 1, [&](int64_t /*only*/) {
      for (int64_t c = 0; c < p_.candidates; ++c)
        team_.add(static_cast<T*>(p_.bias_grad) + bias_offset(c, batch_ * p_.heads + head_), grads[c]);
    });
  }

  /// Or else lists, by query and candidate, where that would add and what weight each value has.
  LACUNA_TASK void list(int64_t* key_rows, int64_t* bias_places, T* weights) const {
    team_.for_each(p_.candidates, [&](int64_t c) {
      const int64_t at = own_ * p_.candidates + c;
      key_rows[at] = key_row(c);
      weights[at] = message_weight(c);
      if (bias_places != nullptr) bias_places[at] = bias_offset(c, batch_ * p_.heads + head_);
    });
  }

 private:
  LACUNA_TASK T* by_query(const void* array, int64_t width) const {
    return static_cast<T*>(const_cast<void*>(array)) + own_ * width;
  }

  LACUNA_TASK int64_t key_row(int64_t c) const {
    return (batch_ * p_.key_grid.rows * p_.key_grid.columns + token(c)) * p_.heads + head_;
  }
  LACUNA_TASK T* by_key(const void* array, int64_t c, int64_t width) const {
    return static_cast<T*>(const_cast<void*>(array)) + key_row(c) * width;
  }

  LACUNA_TASK int64_t token(int64_t c) const {
    return p_.parent_tokens == nullptr
               ? c
               : p_.parent_tokens[parent_ + (c >> 2)] + (c >> 1 & 1) * p_.key_grid.columns + (c & 1);
  }

  LACUNA_TASK int64_t bias_offset(int64_t c, int64_t table) const {
    const auto place = [](int64_t offset, int64_t size) {
      return offset < -size / 2 ? 0 : offset > size / 2 ? size - 1 : offset + size / 2;
    };
    const int64_t key = token(c), row = place(key / p_.key_grid.columns - y_, p_.bias_grid.rows);
    return (table * p_.bias_grid.rows + row) * p_.bias_grid.columns +
           place(key % p_.key_grid.columns - x_, p_.bias_grid.columns);
  }

  LACUNA_TASK T weight(int64_t c) const {
    return std::abs(probabilities_[c]) * (in_fours_ ? static_cast<const T*>(p_.parent_weights)[parent_ + (c >> 2)] : 1);
  }
  LACUNA_TASK T message_weight(int64_t c) const { return probabilities_[c] < 0 ? 0 : weight(c); }

  LACUNA_TASK static T finite(T top) { return top == -kInfinity<T> ? 0 : top; }

  LACUNA_TASK void softmax() const {
    T top = -kInfinity<T>, part = 0;
    team_.for_each(p_.candidates, [&](int64_t c) { top = probabilities_[c] > top ? probabilities_[c] : top; });
    const T shift = finite(team_.max(top));
    team_.for_each(p_.candidates, [&](int64_t c) { part += probabilities_[c] = std::exp(probabilities_[c] - shift); });
    const T total = team_.sum(part);
    team_.for_each(p_.candidates, [&](int64_t c) { probabilities_[c] = total == 0 ? 0 : probabilities_[c] / total; });
  }

  LACUNA_TASK static void softmax_of_four(T* x) {
    const T shift = finite(std::fmax(std::fmax(x[0], x[1]), std::fmax(x[2], x[3])));
    T total = 0;
    for (int i = 0; i < 4; ++i) total += x[i] = std::exp(x[i] - shift);
    for (int i = 0; i < 4; ++i) x[i] = total == 0 ? 0 : x[i] / total;
  }

  /// Each round finds the best candidate that ranks after the last one. Ties go to the earlier, and NaN ranks first.
  LACUNA_TASK void keep_best() const {
    T last = kInfinity<T>;
    int64_t last_slot = -1;
    for (int64_t j = 0; j < p_.kept; ++j) {
      T best = -1;
      int64_t slot = 0;
      team_.for_each(p_.candidates, [&](int64_t c) {
        const T own = weight(c), rank = std::isnan(own) ? kInfinity<T> : own;
        if (rank <= best || rank > last || (rank == last && c <= last_slot)) return;
        best = rank;
        slot = c;
      });
      last = team_.max(best);
      last_slot = team_.min(best == last ? slot : p_.candidates);
      team_.for_each(1, [&](int64_t /*only*/) {
        const int64_t key = token(last_slot), columns = p_.key_grid.columns;
        p_.tokens[own_ * p_.kept + j] = key / columns * 4 * columns + key % columns * 2;
        p_.slots[own_ * p_.kept + j] = last_slot;
        by_query(p_.weights, p_.kept)[j] = weight(last_slot);
        if (p_.splits_weight) probabilities_[last_slot] = -probabilities_[last_slot];
      });
    }
  }

  const QuadTreeProblem& p_;
  Team team_;
  int64_t batch_, head_, y_, x_, own_, parent_;
  bool in_fours_;
  T* probabilities_;
};

}  // namespace lacuna::detail
