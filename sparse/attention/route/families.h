#pragma once

#include "lacuna/sparse/attention/call.h"

// For the first rows of the table: which families of kernels can take a call, and what each would cost.

namespace lacuna::detail {

/// 0 for the row kernel.
int tile_size(AttentionKernel kernel);

/// Why a kernel cannot run; null if it can.
const char* obstacle(AttentionKernel kernel, const AttentionCall& call, const AttentionInputs& inputs);

/// Whether a GPU's row kernel must take each row in slices.
bool is_too_wide_for_a_warp(const AttentionInputs& inputs);

/// The query heads that share both their keys and their lists of a selection.
int64_t heads_sharing_lists(const AttentionCall& call, const AttentionInputs& inputs);

/// The one with the least estimated cost.
AttentionKernel cheapest_family(const AttentionCall& call, const AttentionInputs& inputs);

// Tokens can be put into slots only if the call has no option that goes by a pair's place in the matrix.

bool has_boxes(const AttentionCall& call, const AttentionInputs& inputs);
/// Whether the cheapest way, windows aside, is that kernel on the boxes of the grid.
bool pays_to_reorder(const AttentionCall& call, const AttentionInputs& inputs, AttentionKernel kernel);

bool has_room_for_windows(const AttentionCall& call, const AttentionInputs& inputs);
bool pays_to_gather_windows(const AttentionCall& call, const AttentionInputs& inputs);

/// Whether the CPU should leave 16-bit keys and values as they are stored: see StoredKeys.
bool reads_few_keys(const AttentionInputs& inputs, const AttentionCall& call);

/// The CPU's kernels take only the selections that they can gather into tiles. A Pattern of any other takes little more
/// memory than its indices.
bool needs_a_pattern(const AttentionCall& call, const AttentionInputs& inputs);

/// How a mixed route shares out a pattern.
struct PatternParts {
  Pattern tiled, scattered;
  int tile;
  double cost;
};
const PatternParts& pattern_parts(const Pattern& pattern, const AttentionInputs& inputs);

}  // namespace lacuna::detail
