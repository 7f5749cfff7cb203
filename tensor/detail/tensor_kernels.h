#pragma once

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/map_layout.h"
#include "lacuna/tensor/detail/random_stream.h"

namespace lacuna::detail {

/// No kernel of any family is called with an empty output.
struct TensorKernels {
  /// Both compute in compute_dtype(dtype).
  void (*copy)(const MapLayout& layout, DType dtype);
  void (*add)(const MapLayout& layout, DType dtype);
  /// Both write a contiguous tensor whose dtype is a compute dtype; count's is i64.
  void (*count)(const RawArray& out, std::int64_t begin, std::int64_t step);
  void (*sample)(const RawArray& out, const Distribution& distribution);

  [[gnu::weak]] static const TensorKernels cpu, cuda;
};

}  // namespace lacuna::detail
