#pragma once

#include <cstdint>

#include "lacuna/tensor/dtype.h"

namespace lacuna::detail {

/// A stretch of floats to round to 16 bits. It is a whole number of packs, which are aligned at both ends.
struct Cast {
  static constexpr std::int64_t kPack = 4, kLongest = 4096;

  const float* from;
  std::uint16_t* to;
  int count;
  DType dtype;
};

struct CastKernels {
  /// The list is in the GPU's memory.
  void (*run)(const Cast* casts, std::int64_t count);

  [[gnu::weak]] static const CastKernels cuda;
};

}  // namespace lacuna::detail
