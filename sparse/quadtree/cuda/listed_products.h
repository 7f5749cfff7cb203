#pragma once

#include "lacuna/sparse/quadtree/kernels.h"

namespace lacuna::detail::cuda {

/// The fast way, for float32 rows that one load of each lane covers. It returns false, having done nothing, for others.
bool multiply_listed_in_packs(const ListedProduct& product);

}  // namespace lacuna::detail::cuda
