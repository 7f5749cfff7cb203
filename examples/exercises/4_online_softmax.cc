// Exercise 4, after lesson 8: take a softmax in one pass, with three numbers for memory.
//
// exp(1000) overflows, so a softmax subtracts the largest score from all of them. In one pass, that is not known until
// the end. So keep the sums relative to the largest so far, and rescale them whenever a larger one comes. Fused
// attention does this for each row, and merges the summaries of a long row's parts.
//
// A hidden pair has the score minus infinity. Take care, since that less itself is NaN.

#include <cmath>

#include "examples/exercises/exercises.h"

namespace exercises::online {

Summary add(const Summary& so_far, double score, double value) { to_do("add", so_far, score, value); }

Summary merge(const Summary& a, const Summary& b) { to_do("merge", a, b); }

double mean_of(const Summary& summary) { to_do("mean_of", summary); }

double log_sum_exp(const Summary& summary) { to_do("log_sum_exp", summary); }

}  // namespace exercises::online
