#pragma once

#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/sparse/pattern/selected.h"

namespace lacuna::detail {

/// These plan a selection and run the route's kernels on it. Its lists are not empty, and no size is 0.
struct SelectionKernels {
  void (*forward)(const AttentionProblem& problem, const Selected& selected);
  /// Gathered tiles and rows add to the gradients of k and v, which are then in the compute dtype and zero at first.
  void (*backward)(const AttentionProblem& problem, const Selected& selected);

  static const SelectionKernels cpu, cuda, listed_on_cpu;
};

}  // namespace lacuna::detail
