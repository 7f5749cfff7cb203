#pragma once

#include <cmath>
#include <type_traits>

#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/tensor/detail/portable.h"

namespace lacuna::detail {

/// Whether a value takes the place of the best so far. NaN wins, and a tie does not.
template <class T>
LACUNA_HOST_DEVICE bool beats(T value, T best, bool largest) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(best)) return false;
  }
  return !(largest ? value <= best : value >= best);
}

struct ExtremeKernels {
  /// Each element of the table becomes the best of itself and those paired with it. The dtype is a compute dtype.
  void (*scatter)(const Lookup& lookup, bool largest);

  [[gnu::weak]] static const ExtremeKernels cpu, cuda;
};

}  // namespace lacuna::detail
