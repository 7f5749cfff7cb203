#pragma once

#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail::cuda {

/// Returns i64 keys from 0 to `largest` in order, and writes the place that each had. Equal keys keep their order.
Buffer sort_keys(std::int64_t* places, const RawArray& keys, std::int64_t largest);

/// SortKernels::best_positions without sorting the rows, for up to so many positions in each. It cuts each row into
/// `parts`, and writes the best of each, as positions in the row.
inline constexpr int kMostPicked = 2048;
void pick_best(const RawArray& out, const RawArray& x, std::int64_t parts, bool largest);

}  // namespace lacuna::detail::cuda
