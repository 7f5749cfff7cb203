#pragma once

#include <cstdint>
#include <optional>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// An index tensor as contiguous i64. On the CPU, it is an Error unless each is below `size` or is `ignored`;
/// on a GPU the kernel that reads them checks.
Tensor checked_positions(const Tensor& index, std::int64_t size, std::optional<std::int64_t> ignored = {});
/// That check alone. It only reads, so inside fuse() it ends no kernel but the one that makes the index.
void require_positions(const Tensor& index, std::int64_t size);

/// Whether the index may send so many of `count` terms to one place that the CPU's kernels need float64 for them.
/// It is false for a GPU, whose index cannot be read without waiting, and whose kernels see to that themselves.
bool piles_up(const Tensor& index, std::int64_t count, DType dtype);

}  // namespace lacuna::detail
