#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

enum class Combine { sum, max, min };

template <class T>
LACUNA_HOST_DEVICE T identity_of(Combine how) {
  using Limits = std::numeric_limits<T>;
  if (how == Combine::sum) return 0;
  if constexpr (Limits::has_infinity)
    return how == Combine::max ? -Limits::infinity() : Limits::infinity();
  else
    return how == Combine::max ? Limits::lowest() : Limits::max();
}

template <class T>
LACUNA_HOST_DEVICE T combine(Combine how, T a, T b) {
  // Without branches, loops over this are vectorised.
  const T total = a + b, larger = b > a ? b : a, smaller = b < a ? b : a, best = how == Combine::max ? larger : smaller;
  const T unless_nan = std::is_floating_point_v<T> && std::isnan(b) ? b : best;
  return how == Combine::sum ? total : unless_nan;
}

/// Whether a value takes the place of the best so far. NaN wins, and a tie does not.
template <class T>
LACUNA_HOST_DEVICE bool beats(T value, T best, bool largest) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(best)) return false;
  }
  return !(largest ? value <= best : value >= best);
}

struct ReduceKernels {
  /// Reduces a contiguous [outer, length, inner] to [outer, inner] in its compute dtype, in an order that its shape
  /// fixes. No size is 0. The dtype is a compute dtype or, on a GPU, any floating-point one. Booleans can be summed
  /// too.
  Buffer (*reduce)(Combine how, const RawArray& x);
  /// Likewise a sum of floats over a number. It is taken in float64, so one of narrower floats cannot overflow, and is
  /// exact if they are equal.
  Buffer (*divided_sum)(const RawArray& x, double divisor);
  /// Likewise the first place that holds the maximum or the minimum, as i64.
  Buffer (*find)(Combine how, const RawArray& x);

  static const ReduceKernels cpu, cuda;
};

}  // namespace lacuna::detail
