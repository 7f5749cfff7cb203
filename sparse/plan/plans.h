#pragma once

#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/sparse/plan/row_lists.h"
#include "lacuna/sparse/plan/tile_lists.h"

namespace lacuna::detail {

/// For tiles of 16, 32 or 64. A plan for the CPU has one group. With `folds`, each band of columns goes
/// through its rows of tiles so many times, and counts on as if the copies of the matrix stood one below another.
const TilePlan& tile_plan(const PatternImpl& pattern, int tile, Device device, int folds = 1);
/// Without the lists by column, which take most of the time. The CPU's forward pass needs their masks.
const TilePlan& forward_tile_plan(const PatternImpl& pattern, int tile, Device device);
/// Tiles of 16 in bands of one group, for a warp that works alone.
const TilePlan& strip_plan(const PatternImpl& pattern, Device device);

enum class Along { rows, columns };

/// Structured patterns are walked as runs, unless the kernel needs the entries' numbers.
const RowLists& row_lists(const PatternImpl& pattern, Along along, bool numbered, Device device);

}  // namespace lacuna::detail
