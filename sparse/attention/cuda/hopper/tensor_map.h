#pragma once

#include <cuda.h>

#include "lacuna/sparse/attention/kernels/problem.h"

namespace lacuna::detail::cuda {

/// The copy engine loads panels of so many rows. A panel's row is the 64 or 128 bytes that its swizzle spans.
inline constexpr int kPanelRows = 64;
constexpr int panel_width(int matrix_width) { return matrix_width <= 32 ? 32 : 64; }

/// Describes an array of 16-bit elements to Hopper's copy engine, with coordinates (column, row, head, batch).
/// What lies outside the array arrives as zeros.
CUtensorMap tensor_map(const Heads& array, int panel_width);

}  // namespace lacuna::detail::cuda
