#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/map_layout.h"

namespace lacuna::detail::cpu {

/// Rows and columns of an array, from an offset on.
struct Patch {
  void* data;
  DType dtype;
  std::int64_t offset, between_columns, between_rows;
};

/// Converts as needed, on this thread.
void copy_patch(const Patch& to, const Patch& from, std::int64_t rows, std::int64_t columns);

/// Likewise a layout's first input into its output, in parallel.
void copy_elements(const MapLayout& layout);

}  // namespace lacuna::detail::cpu
