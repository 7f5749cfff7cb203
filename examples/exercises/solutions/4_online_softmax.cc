#include <algorithm>
#include <cmath>

#include "examples/exercises/exercises.h"

namespace exercises::online {

// One pair is a summary too.
Summary add(const Summary& so_far, double score, double value) { return merge(so_far, {score, 1, value}); }

Summary merge(const Summary& a, const Summary& b) {
  const double largest = std::max(a.largest, b.largest);
  if (largest == Summary().largest) return {};
  const double of_a = std::exp(a.largest - largest), of_b = std::exp(b.largest - largest);
  return {largest, of_a * a.total + of_b * b.total, of_a * a.weighted + of_b * b.weighted};
}

double mean_of(const Summary& summary) { return summary.total == 0 ? 0 : summary.weighted / summary.total; }

double log_sum_exp(const Summary& summary) { return summary.largest + std::log(summary.total); }

}  // namespace exercises::online
