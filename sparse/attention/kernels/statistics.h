#pragma once

#include <cmath>

#include "lacuna/sparse/attention/score/score.h"

namespace lacuna::detail {

/// What every kernel saves of a row: a pair's weight is exp((score - top) * rule.unit) * inverse. The two are kept
/// apart because their sum, the log-sum-exp, could not tell the weights of a row that a bias of -1e9 has masked.
template <class Real>
struct alignas(2 * sizeof(Real)) Statistics {
  Real top;      ///< The largest score, or one near it. It is 0 for a row with nothing to attend to,
  Real inverse;  ///< and so is this.
};

/// What the exponentials of a row are taken relative to, given its largest score so far.
template <class Real>
LACUNA_HOST_DEVICE Real finite_top(Real top) {
  return top == -kInfinity<Real> ? 0 : top;
}

/// Ends the softmax of a row, or of a part of it, whose exponentials add up to `total`. Only the first part takes the
/// sink. It returns the factor for the row's weighted sum of values.
template <class Real>
LACUNA_HOST_DEVICE Real finish_row(const ScoreRule& rule, const Head& head, bool is_first_part, Real top, Real total,
                                   Statistics<Real>& saved) {
  Real kept = 1;
  if (rule.sinks.defined() && is_first_part) {
    const Real unit = rule.unit.as<Real>(), largest = std::numeric_limits<Real>::max();
    const Real sink = std::min(rule.sinks.at<Real>(head) / unit, largest), previous = top;
    top = std::max(top, sink);
    kept = std::exp((previous - finite_top(top)) * unit);
    total = total * kept + std::exp((sink - finite_top(top)) * unit);
  }
  saved = {finite_top(top), total == 0 ? 0 : 1 / total};
  return kept * saved.inverse;
}

}  // namespace lacuna::detail
