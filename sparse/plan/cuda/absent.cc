// The GPU kernels of a build without CUDA. They are never called, since no Device can name a GPU there.

#include "lacuna/sparse/plan/range_plan.h"

namespace lacuna::detail {

const RangePlanKernels RangePlanKernels::cuda{};

}  // namespace lacuna::detail
