// Plans a selection, and launches the kernels that the route names.

#include "lacuna/sparse/attention/cuda/selections.cuh"
#include "lacuna/sparse/attention/kernels/selections.h"
#include "lacuna/sparse/plan/cuda/block_lists.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <bool kIsBackward>
void attend(const AttentionProblem& p, const Selected& selected) {
  PlanMemory memory;
  const BlockLists lists = tidy_lists(selected, kIsBackward ? nullptr : "attention", memory);
  if (p.route.lists_keys() || (p.route.listed_forward && !kIsBackward))
    return attend_to_listed_keys(p, lists, kIsBackward);
  if (p.route.gathered) return attend_gathered(p, lists, kIsBackward);
  if (p.route.tile == 0) return attend_by_rows(p, lists, kIsBackward);
  const Walk walk = !kIsBackward ? Walk::forward : p.route.one_pass ? Walk::one_pass : Walk::two_passes;
  const TileAttentionKernels& tiles = TileAttentionKernels::cuda;
  (kIsBackward ? tiles.backward : tiles.forward)(p, plan_tiles(lists, p.route.tile, walk, memory));
}

}  // namespace

const SelectionKernels SelectionKernels::cuda{attend<false>, attend<true>};

}  // namespace lacuna::detail
