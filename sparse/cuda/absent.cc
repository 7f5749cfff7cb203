// The GPU kernels of a build without CUDA. They are never called, since no Device can name a GPU there.

#include "lacuna/sparse/detail/attention_kernels.h"
#include "lacuna/sparse/detail/product_kernels.h"
#include "lacuna/sparse/detail/quadtree_kernels.h"

namespace lacuna::detail {

const PlanKernels PlanKernels::cuda{};
const ProductKernels ProductKernels::cuda{};
const SparseSoftmaxKernels SparseSoftmaxKernels::cuda{};
const QuadTreeKernels QuadTreeKernels::cuda{};
const RowAttentionKernels RowAttentionKernels::cuda{};
const TileAttentionKernels TileAttentionKernels::cuda{};

}  // namespace lacuna::detail
