#pragma once

#include <cstdint>

#include "lacuna/tensor/call.h"

// Copies of a tensor with its elements reordered, repeated or cleared.

namespace lacuna {

/// Reverses the order along each of these dimensions.
Tensor flip(const TensorArg& x, const Dims& dims);
/// Moves the elements `shift` places on along `dim`. Those that leave one end come in at the other.
Tensor roll(const TensorArg& x, std::int64_t shift, int dim);

/// Each slice along `dim`, that many times in a row.
Tensor repeat_interleave(const TensorArg& x, std::int64_t repeats, int dim);
/// Likewise with a count for each slice. The result's size depends on them, so this waits for a GPU.
Tensor repeat_interleave(const TensorArg& x, const Tensor& repeats, int dim);

/// Of x [..., M, N], the elements whose column less their row is at most `diagonal`, with zeros for the rest.
Tensor tril(const TensorArg& x, std::int64_t diagonal = 0);
/// Likewise for at least `diagonal`.
Tensor triu(const TensorArg& x, std::int64_t diagonal = 0);

}  // namespace lacuna
