// The GPU kernels of a build without CUDA. They are never called, since no Device can name a GPU there.

#include "lacuna/engine/detail/sketch_kernels.h"

namespace lacuna::detail {

const SketchKernels SketchKernels::cuda{};

}  // namespace lacuna::detail
