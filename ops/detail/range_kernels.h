#pragma once

#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// Checks of values that live on a GPU, whose Error comes at the next synchronisation. The strings are literals.
struct RangeKernels {
  /// That no element of a contiguous x is below 0 or above 1.
  void (*check_probabilities)(const RawArray& x, const char* op, const char* name);

  [[gnu::weak]] static const RangeKernels cuda;
};

}  // namespace lacuna::detail
