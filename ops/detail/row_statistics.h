#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "lacuna/tensor/detail/portable.h"

// How both back ends measure a row for layer norm and RMS norm.

namespace lacuna::detail {

/// The normalised row is (x * unit - mean - residual) * scale.
template <class T>
struct alignas(16) RowStatistics {
  T unit;      ///< A power of two. It is 1 unless the squares would overflow or underflow.
  T mean;      ///< Only roughly; 0 if it is small, and for RMS norm.
  T residual;  ///< The rest of the mean, without which a constant row would not give zeros.
  T scale;     ///< 1 / sqrt(variance + eps), in those units.
};

/// A Row has:
///   moments(unit, mean)   the means of d and of d^2, for d = x * unit - mean
///   largest()             of |x|
///   any(flag)             whether it is set for any of the rows whose threads must keep in step
template <class T, class Row>
LACUNA_HOST_DEVICE RowStatistics<T> measure(const Row& row, bool centred, T root_eps) {
  RowStatistics<T> found{1, 0, 0, 0};
  T variance = 0;
  const auto measure_spread = [&] {
    const std::array<T, 2> moments = row.moments(found.unit, found.mean);
    found.residual = centred ? moments[0] : 0;
    variance = moments[1] - found.residual * found.residual;
    return variance + (root_eps * found.unit) * (root_eps * found.unit);
  };
  T spread = measure_spread();
  // One pass will do unless the mean is larger than the deviations, which would then be lost in its square.
  if (const bool is_off_centre = centred && !(found.residual * found.residual < variance); row.any(is_off_centre)) {
    if (is_off_centre) found.mean = found.residual;
    spread = measure_spread();
  }
  // The bounds leave room for the cube of the scale, which second derivatives take.
  const bool is_sound = spread > T{0x1p-64} && spread < T{0x1p64} && found.residual * found.residual < spread;
  if (row.any(!is_sound)) {
    // Start again in units of the largest element, and move the mean until little is left over.
    constexpr int kLimit = std::numeric_limits<T>::max_exponent - 2;
    const int exponent = std::clamp(std::ilogb(std::fmax(row.largest(), root_eps)), -kLimit, +kLimit);
    if (!is_sound) found = {std::ldexp(T{1}, -exponent), 0, 0, 0};
    for (int pass = 0; pass < (centred ? 3 : 1); ++pass) {
      if (!is_sound) found.mean += found.residual;
      spread = measure_spread();
    }
    // In those units, eps may have vanished beside a constant row.
    if (!is_sound && variance == 0) return {1, found.mean / found.unit, 0, 1 / root_eps};
  }
  found.scale = 1 / std::sqrt(spread);
  return found;
}

}  // namespace lacuna::detail
