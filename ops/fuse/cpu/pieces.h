#pragma once

#include <vector>

#include "lacuna/ops/fuse/kernel.h"

namespace lacuna::detail::fusion {

/// A kernel finds every piece of a join in every column, and then picks one. These do the same work, each for a stretch
/// of the columns and with only the pieces that lie there. There are none if that would not pay.
std::vector<Kernel> cut_at_joins(const Kernel& kernel);

}  // namespace lacuna::detail::fusion
