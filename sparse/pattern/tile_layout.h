#pragma once

#include "lacuna/sparse/pattern/pattern_impl.h"

// Which tiles of a pattern hold entries.

namespace lacuna::detail {

/// One entry for each tile that holds any. It is kept with the pattern.
const Pattern& tile_layout(const PatternImpl& pattern, int tile);

/// Whether at most `limit` tiles hold entries. It stops counting there, so a scattered graph is dismissed quickly.
bool has_at_most_tiles(const PatternImpl& pattern, int tile, std::int64_t limit);

/// A lower bound on the tiles of 16, 32 or 64, by which a large graph on a GPU is seen to be scattered without a copy
/// on the host. It is 0 for other patterns.
std::int64_t least_tiles(const PatternImpl& pattern, int tile);

}  // namespace lacuna::detail
