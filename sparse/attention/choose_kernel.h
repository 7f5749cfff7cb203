#pragma once

#include "lacuna/sparse/attention/call.h"

// The first step in choosing a route: its family, which follows from the pattern's structure.

namespace lacuna::detail {

/// 0 for the row kernel.
int tile_size(AttentionKernel kernel);
bool has_tiles64(Device device);

/// Why a kernel cannot run; null if it can.
const char* obstacle(AttentionKernel kernel, DType dtype, Device device, std::int64_t width, bool has_entry_bias);

/// The kernel that is forced, if it can run, or else the one with the least estimated cost.
AttentionKernel choose_kernel(const AttentionInputs& inputs, const Pattern& pattern, AttentionKernel forced);

/// How the mixed kernel shares out a pattern.
struct PatternParts {
  Pattern tiled, scattered;
  AttentionKernel kernel;  ///< For the first.
  double cost;
};
const PatternParts& pattern_parts(const Pattern& pattern, Device device);

}  // namespace lacuna::detail
