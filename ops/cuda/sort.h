#pragma once

#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail::cuda {

/// Returns i64 keys from 0 to `largest` in order, and writes the place that each had. Equal keys keep their order.
Buffer sort_keys(int64_t* places, const RawArray& keys, int64_t largest);

}  // namespace lacuna::detail::cuda
