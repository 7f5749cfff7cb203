#pragma once

#include <cstdint>
#include <span>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// Pairs the rows of `picked` [count, width] with rows of `table` [rows, width]. Both are contiguous, in kernel_dtype.
struct SliceJob {
  void* table;
  void* picked;
  const int64_t* index;
  int64_t rows, count, width;
  const void* base = nullptr;  ///< What `add` starts from: null for zeros, or the table itself.
};

/// Every row that moves is multiplied by alpha and by `period` values that repeat along it, in the compute dtype.
struct SliceScaling {
  const char* op;
  DType dtype;
  double alpha = 1;
  const void* values = nullptr;
  int64_t period = 1;
  bool is_narrow = false;  ///< On a GPU, the values may be in a 16-bit dtype instead.
};

/// Each call is one launch, however many jobs it has. No width is 0.
struct SliceKernels {
  /// picked[i] = scaling * table[index[i]]
  void (*take)(std::span<const SliceJob> jobs, const SliceScaling& scaling);
  /// table[r] = base[r] + scaling * the sum of picked[i] where index[i] = r
  void (*add)(std::span<const SliceJob> jobs, const SliceScaling& scaling);
  /// `take`, which also returns [parts, period] that add up to the sum of alpha * table[index[i]] * source[i].
  Buffer (*take_and_correlate)(const SliceJob& job, const SliceScaling& scaling, const void* source);

  static const SliceKernels cpu, cuda;
};

}  // namespace lacuna::detail
