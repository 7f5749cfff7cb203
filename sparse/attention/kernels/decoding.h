#pragma once

#include "lacuna/sparse/attention/kernels/problem.h"

namespace lacuna::detail {

/// The most rows of results that several blocks may each share.
inline constexpr int64_t kMostSplitTasks = 1024;

/// The problem's q, k and v are those of the new tokens. The earlier ones are here.
struct DecodingStep {
  Heads keys, values;
  /// The number of earlier tokens. Then zeros, with which blocks count each other: all of them, and those of each task.
  int64_t* counters;
  RowLists rows;   ///< Of the whole pattern.
  int64_t height;  ///< Of each of its matrices, or 0 if there is only one.
};

struct DecodingKernels {
  void (*attend_and_append)(const AttentionProblem& problem, const DecodingStep& step);

  static const DecodingKernels cuda;
};

}  // namespace lacuna::detail
