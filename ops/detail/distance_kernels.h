#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/portable.h"

namespace lacuna::detail {

/// Turns the products of the rows of a [batch, m, width] and b [batch, n, width] into their Euclidean distances. All
/// arrays are contiguous and in one compute dtype.
struct Distances {
  const void *a, *b, *a_squares, *b_squares;  ///< The last two are the squared lengths of the rows.
  void* products;                             ///< [batch, m, n]
  std::int64_t batch, m, n, width;
  DType dtype;

  /// A squared distance is taken from the product if it is finite, and above this share of the two squared lengths plus
  /// kLeast. Below that it has lost too many digits.
  static constexpr float kLeastShare = 1.0F / 32;
  template <class T>
  static constexpr T kLeast = std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon();

  /// From the differences themselves. Rows count through the batch.
  template <class T>
  LACUNA_HOST_DEVICE T exact(std::int64_t a_row, std::int64_t b_row) const {
    const T *u = static_cast<const T*>(a) + a_row * width, *v = static_cast<const T*>(b) + b_row * width;
    double total = 0;
    for (std::int64_t i = 0; i < width; ++i) total += (double{u[i]} - v[i]) * (double{u[i]} - v[i]);
    if (sizeof(T) == 4 || !(total < kLeast<double> || total == kInfinity<double>))
      return static_cast<T>(std::sqrt(total));
    total = 0;
    for (std::int64_t i = 0; i < width; ++i) total = std::hypot(total, double{u[i]} - v[i]);
    return static_cast<T>(total);
  }
};

struct DistanceKernels {
  void (*finish)(const Distances& job);

  [[gnu::weak]] static const DistanceKernels cpu, cuda;
};

}  // namespace lacuna::detail
