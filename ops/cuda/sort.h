#pragma once

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail::cuda {

/// For contiguous i64 keys from 0 to `largest`: [2, count], the keys in order and then the place that each had.
/// Equal keys keep their order.
Tensor sorted_with_places(const Tensor& keys, std::int64_t largest);

}  // namespace lacuna::detail::cuda
