#pragma once

#include "lacuna/sparse/attention.h"

// Every choice between kernels, and the figures behind it.

namespace lacuna::detail {

/// 0 for the row kernel.
int tile_size(AttentionKernel kernel);

/// The kernel that the options force, if it can run, or else the one with the least estimated cost.
AttentionKernel choose_attention_kernel(const Tensor& q, const Tensor& v, const Pattern& pattern,
                                        const AttentionOptions& options);

}  // namespace lacuna::detail
