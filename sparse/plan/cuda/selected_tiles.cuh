#pragma once

#include "lacuna/sparse/plan/cuda/block_lists.cuh"
#include "lacuna/sparse/plan/tile_lists.h"

namespace lacuna::detail::cuda {

/// The lists of tiles that some passes walk.
enum class Walk { forward, two_passes, one_pass };

/// For ranges, and for blocks that are made of whole tiles. It makes only the lists of that walk.
TilePlan plan_tiles(const BlockLists& lists, int tile, Walk walk, PlanMemory& memory);

}  // namespace lacuna::detail::cuda
