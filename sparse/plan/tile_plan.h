#pragma once

#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/sparse/plan/tile_lists.h"

namespace lacuna::detail {

/// For tiles of 16, 32 or 64. A plan for the CPU has one group.
const TilePlan& tile_plan(const PatternImpl& pattern, int tile, Device device);

}  // namespace lacuna::detail
