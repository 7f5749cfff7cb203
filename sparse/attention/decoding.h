#pragma once

#include "lacuna/sparse/attention/call.h"

// Attention for new tokens whose position only the GPU knows, so that one CUDA graph serves every position.

namespace lacuna::detail {

/// A cache's state on its device, as i64. The first is the number of its tokens, and the kernel keeps the rest.
Tensor decoding_counters(Device device);

/// The inputs are those of the new tokens, and the pattern is that of the whole text.
void check_decoding(const AttentionInputs& fresh, int64_t capacity, const Pattern& pattern,
                    const AttentionOptions& options);

/// `keys` and `values` are [..., Hk, capacity, width], laid out so that a kernel takes them as they are. The caller has
/// checked that the new tokens fit.
Tensor attend_and_append(const AttentionInputs& fresh, const Tensor& keys, const Tensor& values, const Tensor& counters,
                         const Pattern& pattern, const AttentionOptions& options);

}  // namespace lacuna::detail
