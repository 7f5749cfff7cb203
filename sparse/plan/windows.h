#pragma once

#include <vector>

#include "lacuna/sparse/pattern/pattern_impl.h"

// Finds a pattern's windows: small sets of tokens that attend only among themselves. They are packed into rooms, which
// all have as many slots, and one block of a GPU keeps a whole room in shared memory.

namespace lacuna::detail {

struct Windows {
  HostVector<int32_t> slots;  ///< Of each token. Those of a window are in order.
  int64_t slot_count = 0;
  int room = 0;
};

/// Those of each of the pattern's parts, or none if any part has a window that is too large for a room.
/// Graphs that are given as CSR are not searched.
const std::vector<Windows>& windows_of(const PatternImpl& pattern);

}  // namespace lacuna::detail
