#pragma once

#include "lacuna/sparse/attention/kernels/problem.h"

// The maths of merging, for both devices. It serves long rows, split keys and mixed patterns.

namespace lacuna::detail {

/// One row of the result, and where its parts lie.
template <class Real>
class MergedRow {
 public:
  LACUNA_HOST_DEVICE static int64_t tasks(const Parts& parts, const Heads& out) {
    return parts.heads * (parts.count > 0 ? out.rows : parts.lists.piece_count);
  }

  /// A long line is the task of its first piece. The other tasks have a count of 0.
  LACUNA_HOST_DEVICE MergedRow(const AttentionProblem& p, const Parts& parts, const Heads& out, int64_t task)
      : statistics_(static_cast<const Statistics<Real>*>(parts.statistics)),
        first_(task),
        stride_(parts.count > 0 ? tasks(parts, out) : 1),
        unit_(p.rule.unit.as<Real>()) {
    const int64_t per_head = parts.count > 0 ? out.rows : parts.lists.piece_count;
    head = p.head(parts.first_head + task / per_head);
    row = task % per_head;
    count = parts.count;
    if (count > 0) return;
    const Piece piece = parts.lists.pieces[row];
    row = piece.row - p.pattern_matrix(head.flat) * out.rows;
    if (piece.skipped == 0 && row >= 0 && row < out.rows)
      count = ceil_div(parts.lists.length(piece.row), parts.lists.piece_length);
  }

  /// A part's row among the values.
  LACUNA_HOST_DEVICE int64_t place(int64_t part) const { return first_ + part * stride_; }

  LACUNA_HOST_DEVICE Real top(int64_t part) const {
    const Statistics<Real> own = statistics_[place(part)];
    return own.inverse == 0 ? -kInfinity<Real> : own.top;
  }

  /// The sum of a part's exponentials, relative to the largest of the tops.
  LACUNA_HOST_DEVICE Real total(int64_t part, Real largest) const {
    const Statistics<Real> own = statistics_[place(part)];
    return own.inverse == 0 ? 0 : std::exp((own.top - largest) * unit_) / own.inverse;
  }

  Head head;
  int64_t row, count;

 private:
  const Statistics<Real>* statistics_;
  int64_t first_, stride_;
  Real unit_;
};

}  // namespace lacuna::detail
