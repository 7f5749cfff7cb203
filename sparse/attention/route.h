#pragma once

#include "lacuna/sparse/attention.h"

// Every choice between kernels, and the figures behind it.

namespace lacuna::detail {

/// 0 for the row kernel.
int tile_size(AttentionKernel kernel);

/// The kernel that the options force, if it can run, or else the one with the least estimated cost.
AttentionKernel choose_attention_kernel(const Tensor& q, const Tensor& v, const Pattern& pattern,
                                        const AttentionOptions& options);

/// How the mixed kernel shares out a pattern.
struct PatternParts {
  Pattern tiled, scattered;
  AttentionKernel kernel;  ///< For the first.
  double cost;
};
const PatternParts& pattern_parts(const Pattern& pattern, Device device);

}  // namespace lacuna::detail
