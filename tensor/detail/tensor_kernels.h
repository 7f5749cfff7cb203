#pragma once

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/map_layout.h"
#include "lacuna/tensor/detail/random_stream.h"

namespace lacuna::detail {

/// A stretch of floats to round to 16 bits. It is a whole number of packs, which are aligned at both ends.
struct Cast {
  static constexpr int64_t kPack = 4, kLongest = 4096;

  const float* from;
  std::uint16_t* to;
  int count;
  DType dtype;
};

/// No kernel of any family is called with an empty output.
struct TensorKernels {
  /// Both compute in compute_dtype(dtype).
  void (*copy)(const MapLayout& layout, DType dtype);
  void (*add)(const MapLayout& layout, DType dtype);
  /// Both write a contiguous tensor whose dtype is a compute dtype; count's is i64.
  void (*count)(const RawArray& out, int64_t begin, int64_t step);
  void (*sample)(const RawArray& out, const Distribution& distribution);
  /// Only for a GPU, in whose memory the list is.
  void (*cast)(const Cast* casts, int64_t count) = nullptr;

  static const TensorKernels cpu, cuda;
};

}  // namespace lacuna::detail
