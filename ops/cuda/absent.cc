// The GPU kernels of a build without CUDA. They are never called, since no Device can name a GPU there.

#include "lacuna/ops/detail/bent_product.h"
#include "lacuna/ops/detail/count_kernels.h"
#include "lacuna/ops/detail/distance_kernels.h"
#include "lacuna/ops/detail/dropout_mask.h"
#include "lacuna/ops/detail/extreme_kernels.h"
#include "lacuna/ops/detail/formulas.h"
#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/ops/detail/matmul_kernels.h"
#include "lacuna/ops/detail/output_product.h"
#include "lacuna/ops/detail/range_kernels.h"
#include "lacuna/ops/detail/reduce_kernels.h"
#include "lacuna/ops/detail/resize_kernels.h"
#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/ops/detail/slice_kernels.h"
#include "lacuna/ops/detail/triangle_kernels.h"
#include "lacuna/ops/detail/window_kernels.h"

namespace lacuna::detail {

const BentProductKernels BentProductKernels::cuda{};
const CountKernels CountKernels::cuda{};
const DistanceKernels DistanceKernels::cuda{};
const DropoutKernels DropoutKernels::cuda{};
const ExtremeKernels ExtremeKernels::cuda{};
const FormulaKernels FormulaKernels::cuda{};
const IndexKernels IndexKernels::cuda{};
const MatmulKernels MatmulKernels::cuda{};
const ColumnSoftmaxKernels ColumnSoftmaxKernels::cuda{};
const NormKernels NormKernels::cuda{};
const OutputProductKernels OutputProductKernels::cuda{};
const PatchlessKernels PatchlessKernels::cuda{};
const RangeKernels RangeKernels::cuda{};
const ReduceKernels ReduceKernels::cuda{};
const ResizeKernels ResizeKernels::cuda{};
const SliceKernels SliceKernels::cuda{};
const SoftmaxKernels SoftmaxKernels::cuda{};
const SortKernels SortKernels::cuda{};
const TriangleKernels TriangleKernels::cuda{};
const WindowKernels WindowKernels::cuda{};

}  // namespace lacuna::detail
