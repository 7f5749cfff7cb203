// A build without CUDA never calls these, since no Device can name a GPU there.

#include "lacuna/ops/fuse/kernel.h"

namespace lacuna::detail::fusion {

const FusedKernels FusedKernels::cuda{};

}  // namespace lacuna::detail::fusion
