#pragma once

#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

struct TriangleKernels {
  /// Copies the elements of a contiguous x [..., M, N] with `low` <= column - row <= `high`, and zeroes the others.
  void (*keep_diagonals)(const RawArray& out, const RawArray& x, std::int64_t low, std::int64_t high);

  [[gnu::weak]] static const TriangleKernels cpu, cuda;
};

}  // namespace lacuna::detail
