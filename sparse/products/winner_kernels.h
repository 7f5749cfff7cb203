#pragma once

#include "lacuna/sparse/pattern/entries.h"

namespace lacuna::detail {

/// For each row of a product, and each of x's channels, the search for the entry whose value times x is the best: the
/// first NaN, or else the first of the largest. Arrays are contiguous and in a compute dtype, and no size is 0.
struct WinnerSearch {
  Entries entries;
  std::int64_t batch, channels;
  std::int64_t columns;  ///< In all the matrices.
  double sign;           ///< -1 finds the smallest.
  DType dtype;
  /// [batch, 1 + nnz] and [batch, 1 + columns, channels]. The first of each is for the rows that have no entries.
  const void *values, *x;
  /// The results [batch, rows, channels], as positions in those two.
  std::int64_t *best_entries, *best_columns;
};

struct WinnerKernels {
  void (*find)(const WinnerSearch& search);

  [[gnu::weak]] static const WinnerKernels cpu, cuda;
};

}  // namespace lacuna::detail
