#pragma once

#include <cstdint>
#include <type_traits>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// What running sums of a T are kept in, so that they do not drift.
template <class T>
using RunningSum = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

/// Arrays are contiguous.
struct CountKernels {
  /// Running sums along the middle of [outer, length, inner], from either end. Both arrays have one dtype: a compute
  /// dtype or, on a GPU, any floating-point one.
  void (*scan)(const RawArray& out, const RawArray& x, bool backwards);
  /// Writes the indices of the true elements to `out` [their number, the mask's rank], in row-major order.
  void (*list_true)(const RawArray& out, const RawArray& mask);
  /// Adds 1 to counts[i] for each i in the index. Both are i64.
  void (*tally)(const RawArray& counts, const RawArray& index);
  /// For each of `shares` [rows, count], which lie in [0, 1), the first place where a row of `sums` [rows, length] is
  /// above that share of its last. Both are f64.
  void (*find_shares)(const RawArray& out, const RawArray& sums, const RawArray& shares);

  static const CountKernels cpu, cuda;
};

}  // namespace lacuna::detail
