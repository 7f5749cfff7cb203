#pragma once

#include "lacuna/sparse/attention/call.h"
#include "lacuna/sparse/attention/problem.h"

// The first step in choosing a route: its family, which follows from the pattern's structure.

namespace lacuna::detail {

/// What decides which kernels can take a call, and what each would cost.
struct Operands {
  Device device;
  DType dtype;
  std::int64_t width;  ///< Of the keys or of the values, whichever are wider.
  bool has_entry_bias;
  const SelectionImpl* selection = nullptr;
};
Operands operands_of(const AttentionProblem& problem, Device device, const SelectionImpl* selection = nullptr);

/// 0 for the row kernel.
int tile_size(AttentionKernel kernel);

/// Why a kernel cannot run; null if it can.
const char* obstacle(AttentionKernel kernel, const Operands& operands);

/// Whether the CPU should leave 16-bit keys and values as they are stored: see few_keys.h.
bool reads_few_keys(const AttentionInputs& inputs, const Pattern& pattern);

/// The kernel that is forced, if it can run, or else the one with the least estimated cost.
AttentionKernel choose_kernel(const AttentionInputs& inputs, const Pattern& pattern, AttentionKernel forced);

/// Likewise, by the selection's sizes alone. The CPU's kernels take only what they can gather into tiles, and for the
/// rest this returns nothing: a Pattern of it takes little more memory than its indices.
std::optional<AttentionKernel> choose_kernel(const AttentionInputs& inputs, const SelectionImpl& selection,
                                             AttentionKernel forced);

/// How the mixed kernel shares out a pattern.
struct PatternParts {
  Pattern tiled, scattered;
  AttentionKernel kernel;  ///< For the first.
  double cost;
};
const PatternParts& pattern_parts(const Pattern& pattern, const Operands& operands);

}  // namespace lacuna::detail
