#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// A sketch of a stretch of elements is this many sums, and then a sum of squares. Each element gets a random weight,
/// and is added to one of the sums. So two sketches' sums lie about as far apart as their weighted elements do.
/// Elements that are not finite count as 0. Whole numbers are hashed, and add no squares, so they must match exactly.
inline constexpr int kSketchSums = 8;

struct SketchKernels {
  /// Writes f64 [stretches, kSketchSums + 1] for x, which is cut into that many equal stretches.
  void (*sketch)(const RawArray& out, const RawArray& x);

  static const SketchKernels cuda;
};

}  // namespace lacuna::detail
