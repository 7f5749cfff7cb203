// The GPU kernels of a build without CUDA. They are never called, since no Device can name a GPU there.

#include "lacuna/sparse/quadtree/kernels.h"

namespace lacuna::detail {

const QuadTreeKernels QuadTreeKernels::cuda{};

}  // namespace lacuna::detail
