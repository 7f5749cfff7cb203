#pragma once

#include <cstdint>
#include <optional>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// Whether a quick look shows that each element of x, which is contiguous, in a compute dtype and on the CPU, is from
/// `low` to `high`. It does not look at short ones.
bool is_known_within(const Tensor& x, double low, double high);

/// An index tensor as contiguous i64. On the CPU, it is an Error unless each is below `size` or is `ignored`;
/// on a GPU the kernel that reads them checks.
Tensor checked_positions(const Tensor& index, std::int64_t size, std::optional<std::int64_t> ignored = {});
/// That check alone. It only reads, so inside fuse() it ends no kernel but the one that makes the index.
void require_positions(const Tensor& index, std::int64_t size);

/// scatter_add into zeros, along the last dimension, of contiguous i64 terms.
Tensor added_to_zeros(const char* op, const Shape& shape, const Tensor& index, const Tensor& terms);

/// The indices of topk(), for a dimension from 0 on.
Tensor best_positions(const Tensor& x, std::int64_t k, int dim, bool largest);

/// Whether the index may send so many of `count` terms to one place that the CPU's kernels need float64 for them.
/// It is false for a GPU, whose index cannot be read without waiting, and whose kernels see to that themselves.
bool piles_up(const Tensor& index, std::int64_t count, DType dtype);

}  // namespace lacuna::detail
