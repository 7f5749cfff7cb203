#pragma once

#include <optional>

#include "lacuna/sparse/top_blocks.h"

namespace lacuna::detail {

/// What the learned methods add to top_blocks().
struct BlockLayout {
  /// Ranges on q's device, which all the heads share. With blocks of several keys they must be documents, whose blocks
  /// and summaries are numbered as BlockChoice says, and a query's own block is left out.
  std::optional<Selection> within = {};
  /// Unless these are 0, a summary stands for the `length` keys from a multiple of `stride` on, and its score counts
  /// for each block that it overlaps.
  int length = 0, stride = 0;
};

Selection choose_blocks(const Tensor& q, const Tensor& summaries, int64_t keys, int64_t count,
                        const TopBlocksOptions& options, const BlockLayout& layout);

/// Checks the arguments that both kinds of top_blocks() have.
int64_t checked_block_count(const Tensor& q, int64_t keys, int64_t count, const TopBlocksOptions& options);
/// How many of the last blocks are taken without a score.
int last_taken(const TopBlocksOptions& options);
Selection selection_of(const Tensor& lists, int64_t keys, const TopBlocksOptions& options);

}  // namespace lacuna::detail
