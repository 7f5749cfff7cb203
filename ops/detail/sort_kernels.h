#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

template <class T>
using SortKey = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

/// An unsigned number that is lower the better the value ranks. Both zeros share one, and so do all NaNs.
template <class T, class Key = SortKey<T>>
LACUNA_HOST_DEVICE Key sort_key(T value, bool largest) {
  constexpr int kSignBit = 8 * sizeof(T) - 1;
  const auto bits = std::bit_cast<Key>(value + T{0});
  Key key = bits ^ Key{1} << kSignBit;
  if constexpr (std::is_floating_point_v<T>) key = std::isnan(value) ? ~Key{0} : key ^ (-(bits >> kSignBit) >> 1);
  return largest ? ~key : key;
}

struct SortKernels {
  /// Writes the positions of the best elements of each row of x [rows, length], a compute dtype, to `out` [rows, k].
  void (*best_positions)(const RawArray& out, const RawArray& x, bool largest);

  static const SortKernels cpu, cuda;
};

}  // namespace lacuna::detail
