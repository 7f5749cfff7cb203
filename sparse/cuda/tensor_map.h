#pragma once

#include <cuda.h>

#include "lacuna/sparse/detail/attention_kernels.h"

namespace lacuna::detail::cuda {

/// The side of the squares that the copy engine loads: a row of one is the 128 bytes that its swizzle spans.
inline constexpr int kPanelSide = 64;

/// Describes an array of 16-bit elements to Hopper's copy engine, with coordinates (column, row, head, batch).
/// What lies outside the array arrives as zeros.
CUtensorMap tensor_map(const Heads& array);

}  // namespace lacuna::detail::cuda
