#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/map_layout.h"

namespace lacuna::detail::cpu {

/// Every array of a block can be read or written up to the next multiple of this, so vector loops need no tail.
inline constexpr int64_t kBlockPadding = 16;

/// Computes `count` results from contiguous inputs. `out` may be one of them.
template <class T>
using BlockFunction = void (*)(T* out, const T* a, const T* b, const T* c, int64_t count);

/// Walks a layout in parallel. Arrays that are strided or of another type than T pass through buffers in the L1 cache,
/// so one small function serves every dtype and every stride.
template <class T>
void map(const MapLayout& layout, BlockFunction<T> function);

/// Rows and columns of an array, from an offset on.
struct Patch {
  void* data;
  DType dtype;
  int64_t offset, between_columns, between_rows;
};

/// Converts as needed, on this thread.
void copy_patch(const Patch& to, const Patch& from, int64_t rows, int64_t columns);

/// Likewise a layout's first input into its output, in parallel.
void copy_elements(const MapLayout& layout);

}  // namespace lacuna::detail::cpu
