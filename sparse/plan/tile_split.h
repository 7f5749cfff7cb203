#pragma once

#include <utility>

#include "lacuna/sparse/pattern/pattern_impl.h"

namespace lacuna::detail {

/// The entries of the tiles that hold at least `least` of them, and the other entries. A large graph on a GPU is left
/// whole, as the second, if the first is sure to have under a tenth of it.
std::pair<Pattern, Pattern> split_by_tiles(const PatternImpl& pattern, int tile, std::int64_t least);

}  // namespace lacuna::detail
