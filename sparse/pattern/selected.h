#pragma once

#include <algorithm>
#include <cstdint>

#include "lacuna/tensor/detail/portable.h"

namespace lacuna::detail {

/// A Selection as kernels see it, for so many rows and columns. A query takes the keys that lie both in its range and
/// in its blocks.
struct Selected {
  struct Range {
    int32_t begin, end;
  };

  LACUNA_HOST_DEVICE Range range(int64_t matrix, int64_t query) const {
    const auto cut = [&](int64_t key) { return static_cast<int32_t>(std::clamp<int64_t>(key, 0, columns)); };
    if (!is_ranges) return {0, cut(is_causal ? query + query_offset + 1 : columns)};
    const int64_t* own = given + 2 * (matrix * rows + query);
    return {cut(own[0]), std::max(cut(own[0]), cut(own[1]))};
  }

  LACUNA_HOST_DEVICE bool has(int64_t matrix, int64_t query, int64_t key) const {
    if (const Range own = range(matrix, query); key < own.begin || key >= own.end) return false;
    if (is_ranges) return true;
    const int64_t* list = given + (matrix * lists + query / queries) * listed;
    return std::find(list, list + listed, key / block_size) != list + listed;
  }

  /// The most that one list can hold without a repeat.
  LACUNA_HOST_DEVICE int64_t most_blocks() const { return std::min(listed, block_count); }

  const int64_t* given;  ///< [matrices, rows, 2] for ranges, and [matrices, lists, listed] for blocks.
  int64_t matrices, rows, columns, query_offset;
  int64_t lists, listed, block_count;
  int32_t block_size, queries;
  bool is_ranges, is_causal;
};

}  // namespace lacuna::detail
