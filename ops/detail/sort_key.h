#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "lacuna/tensor/detail/portable.h"

namespace lacuna::detail {

/// An unsigned number that is lower the better the value ranks. Both zeros share one, and so do all NaNs.
template <class T>
LACUNA_HOST_DEVICE std::uint64_t sort_key(T value, bool largest) {
  constexpr std::uint64_t kSign = std::uint64_t{1} << 63;
  std::uint64_t key = UINT64_MAX;
  if constexpr (std::is_integral_v<T>) {
    key = static_cast<std::uint64_t>(value) ^ kSign;
  } else if (!std::isnan(value)) {
    const auto bits = std::bit_cast<std::uint64_t>(static_cast<double>(value) + 0.0);
    key = (bits & kSign) != 0 ? ~bits : bits | kSign;
  }
  return largest ? ~key : key;
}

}  // namespace lacuna::detail
