#pragma once

#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/sparse/pattern/selected.h"

// A tile kernel gives a hidden pair a weight of zero, and zero times a NaN or an infinity is NaN. Such a leak always
// leaves a result that is not finite, which is cheap to notice, and the kernel then raises the problem's alarm.
// The CPU answers it by running the call again on the row kernel. A GPU, for which the host must not wait, follows its
// tile kernels with one that ends at once if there is no alarm, and otherwise works out each such result pair by pair.

namespace lacuna::detail {

/// A selection, or else the lists of a pattern or of each of its grids. The problem has the tokens in their own order.
struct RepairedPairs {
  struct Grid {
    TileLists by_row, by_column;
    SlotOrders orders;
  };

  Selected selected = {};
  Grid grids[kMostGrids] = {};
  int grid_count = 0;
};

struct RepairKernels {
  /// It mends the output, or in backward the gradients of q, k and v.
  void (*repair)(const AttentionProblem& problem, const RepairedPairs& pairs, bool is_backward);

  static const RepairKernels cuda;
};

}  // namespace lacuna::detail
