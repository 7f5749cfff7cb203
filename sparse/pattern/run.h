#pragma once

#include <algorithm>
#include <cstdint>

#include "lacuna/tensor/detail/portable.h"

namespace lacuna::detail {

/// Evenly spaced columns of one row.
struct Run {
  int32_t first;
  int32_t count;  ///< At least 1.
  int32_t step;   ///< 1 if the count is.

  /// A count below 1 makes an empty run, which no row stores.
  static Run of(int64_t first, int64_t count, int64_t step = 1) {
    if (count <= 0) return {0, 0, 1};
    return {static_cast<int32_t>(first), static_cast<int32_t>(count), static_cast<int32_t>(count == 1 ? 1 : step)};
  }

  LACUNA_HOST_DEVICE int64_t at(int64_t index) const { return first + index * step; }
  LACUNA_HOST_DEVICE int64_t last() const { return at(count - 1); }
  /// The part from column `begin` up to, but not including, `end`.
  Run within(int64_t begin, int64_t end) const {
    const auto before = [&](int64_t column) {
      const int64_t distance = std::max<int64_t>(column - first, 0);
      return std::min<int64_t>(count, step > 1 ? ceil_div(distance, step) : distance);
    };
    const int64_t skipped = before(begin);
    return of(at(skipped), before(end) - skipped, step);
  }
  bool contains(int64_t column) const { return column >= first && column <= last() && (column - first) % step == 0; }
  bool operator==(const Run&) const = default;
};

}  // namespace lacuna::detail
