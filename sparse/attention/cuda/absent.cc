// The GPU kernels of a build without CUDA. They are never called, since no Device can name a GPU there.

#include "lacuna/sparse/attention/decoding_kernels.h"
#include "lacuna/sparse/attention/repair.h"
#include "lacuna/sparse/attention/selected_kernels.h"

namespace lacuna::detail {

const DecodingKernels DecodingKernels::cuda{};
const EntryDropoutKernels EntryDropoutKernels::cuda{};
const MergeKernels MergeKernels::cuda{};
const RepairKernels RepairKernels::cuda{};
const RowAttentionKernels RowAttentionKernels::cuda{};
const SelectionKernels SelectionKernels::cuda{};
const TileAttentionKernels TileAttentionKernels::cuda{};

}  // namespace lacuna::detail
