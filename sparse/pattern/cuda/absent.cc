// The GPU kernels of a build without CUDA. They are never called, since no Device can name a GPU there.

#include "lacuna/sparse/pattern/csr_kernels.h"
#include "lacuna/sparse/pattern/segment_kernels.h"

namespace lacuna::detail {

const CsrKernels CsrKernels::cuda{};
const SegmentKernels SegmentKernels::cuda{};

}  // namespace lacuna::detail
