#pragma once

#include <cstdint>
#include <optional>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// An index tensor as contiguous i64. On the CPU, it is an Error unless each is below `size` or is `ignored`;
/// on a GPU the kernel that reads them checks.
Tensor checked_positions(const Tensor& index, std::int64_t size, std::optional<std::int64_t> ignored = {});

}  // namespace lacuna::detail
