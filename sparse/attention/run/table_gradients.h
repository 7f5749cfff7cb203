#pragma once

#include "lacuna/sparse/attention/call.h"
#include "lacuna/sparse/attention/kernels/problem.h"

namespace lacuna::detail {

/// For so many exact sums of terms of this compute dtype, and the totals [1, count] of those in float64.
Tensor empty_bins(int64_t count, TensorOptions options);
Tensor total_of_bins(const Tensor& bins);

/// How many of a problem's heads can add to the learned biases' gradients at once, each to a copy of its own.
int64_t heads_with_room(const AttentionProblem& problem, Device device);

/// The memory in which the kernels add up the gradients of a score's tables.
class TableGradients {
 public:
  /// Points the problem at zeros, for each table that `wanted` has.
  TableGradients(AttentionProblem& problem, const AttentionInputs& wanted, Device device);

  /// Adds up the copies and the bins, once the kernels have run.
  void finish(AttentionInputs& gradients) const;

 private:
  const AttentionInputs& wanted_;
  DType dtype_;
  AttentionInputs sums_;
};

}  // namespace lacuna::detail
