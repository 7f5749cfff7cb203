#pragma once

#include <cstdint>
#include <optional>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// An index tensor as contiguous i64. On the CPU, it is an Error unless each is below `size` or is `ignored`;
/// on a GPU the kernel that reads them checks.
Tensor checked_positions(const Tensor& index, std::int64_t size, std::optional<std::int64_t> ignored = {});

/// Whether `count` terms, sent by the index to `size` places, may pile up so high on one that float32 would drift.
/// A GPU's index cannot be read without waiting, so there it goes by the sizes alone.
bool piles_up(const Tensor& index, std::int64_t count, std::int64_t size, DType dtype);

}  // namespace lacuna::detail
