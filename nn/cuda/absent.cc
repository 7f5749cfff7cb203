// The GPU kernels of a build without CUDA. They are never called, since no Device can name a GPU there.

#include "lacuna/nn/detail/head_kernels.h"
#include "lacuna/nn/detail/optimizer_kernels.h"

namespace lacuna::detail {

const HeadKernels HeadKernels::cuda{};
const OptimizerKernels OptimizerKernels::cuda{};

}  // namespace lacuna::detail
