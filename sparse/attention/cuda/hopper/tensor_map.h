#pragma once

#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/tensor/cuda/tensor_map.h"

namespace lacuna::detail::cuda {

/// The copy engine loads panels of so many rows. A panel's row is the 64 or 128 bytes that its swizzle spans.
inline constexpr int kPanelRows = 64;
constexpr int panel_width(int matrix_width) { return matrix_width <= 32 ? 32 : 64; }

/// Describes an array of 16-bit elements to Hopper's copy engine, with coordinates (column, row, head, batch).
/// To work in place on a grid, the row is two coordinates. What lies outside the array arrives as zeros.
inline CUtensorMap tensor_map(const Heads& array, int panel_width, const SlotOrder& order = {}) {
  const auto size = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  // A dimension of size 1 may have any stride, but the driver wants a multiple of 16 bytes.
  const auto bytes = [&](int64_t stride, int64_t count) { return size(2 * (count == 1 ? array.width : stride)); };
  if (order.is_in_place) {
    const int64_t lines = order.token_count / order.line;
    return tensor_map(array.data,
                      {size(array.width), size(order.line), size(lines), size(array.heads), size(array.batch)},
                      {bytes(array.row_stride, order.line), bytes(array.row_stride * order.line, lines),
                       bytes(array.head_stride, array.heads), bytes(array.batch_stride, array.batch)},
                      panel_width, order.width, order.height);
  }
  return tensor_map(array.data, {size(array.width), size(array.rows), size(array.heads), size(array.batch)},
                    {bytes(array.row_stride, array.rows), bytes(array.head_stride, array.heads),
                     bytes(array.batch_stride, array.batch)},
                    panel_width, kPanelRows);
}

}  // namespace lacuna::detail::cuda
