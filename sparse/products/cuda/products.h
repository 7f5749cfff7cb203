#pragma once

#include "lacuna/sparse/products/kernels.h"

namespace lacuna::detail::cuda {

/// Each has a file of its own.
void multiply_tiles(const SparseProduct& problem);
void multiply_tiny(const SparseProduct& problem);
void multiply_with_cusparse(const SparseProduct& problem);

}  // namespace lacuna::detail::cuda
