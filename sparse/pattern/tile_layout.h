#pragma once

#include <utility>

#include "lacuna/sparse/pattern/pattern_impl.h"

// Which tiles of a pattern hold entries.

namespace lacuna::detail {

/// One entry for each tile that holds any. It is kept with the pattern.
const Pattern& tile_layout(const PatternImpl& pattern, int tile);

/// Whether at most `limit` tiles hold entries. It stops counting there, so a scattered graph is dismissed quickly.
bool has_at_most_tiles(const PatternImpl& pattern, int tile, int64_t limit);

/// The entries of the tiles that hold at least `least` of them, and the other entries. A large graph on a GPU is left
/// whole, as the second, if the first is sure to have under a tenth of it.
std::pair<Pattern, Pattern> split_by_tiles(const PatternImpl& pattern, int tile, int64_t least);

}  // namespace lacuna::detail
