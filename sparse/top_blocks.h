#pragma once

#include <cstdint>
#include <functional>

#include "lacuna/sparse/attention.h"

// Choosing the blocks of a Selection. Scores are made for a stretch of queries at a time and then dropped, so memory
// does not grow with queries times keys. No gradient passes through a choice. A score of -inf is never chosen, NaN
// counts as the largest, so that it shows in the result, and a tie goes to the earlier block.

namespace lacuna {

struct TopBlocksOptions {
  int block_size = 1;
  /// A query attends to no key after its own, and the last query stands at the last key. With blocks of several keys it
  /// always takes its own block, whose score could tell of later keys.
  bool causal = false;
  int first = 0;  ///< So many of the first blocks are taken whatever their scores,
  int last = 0;   ///< and so many of the last that a query may take.

  // These two go with summaries.

  /// So many neighbouring heads of q add up their scores, and share a list. They must share their summaries.
  int heads = 1;
  /// From a head's product with a summary to its score. It is traced as AttentionOptions::score is, and runs inside the
  /// kernel. at.query is the row of q, and at.key the number of the block.
  std::function<Tensor(const Tensor& product, const AttentionPair& at)> score = {};
};

/// For each query of q [..., H, M, D], the `count` blocks whose summaries [..., Hk, blocks, D] have the largest product
/// with it, or as many as it may take. The blocks are those of so many `keys`, and the result serves no other number.
Selection top_blocks(const TensorArg& q, const Tensor& summaries, std::int64_t keys, std::int64_t count,
                     const TopBlocksOptions& options = {});

/// Gives the scores [..., end - begin, blocks] of the first so many blocks, for the queries from `begin` up to `end`.
using BlockScorer = std::function<Tensor(std::int64_t begin, std::int64_t end, std::int64_t blocks)>;

/// Likewise by scores of any kind, whose leading dimensions the result has. Only q's shape is used. It is slower, since
/// the scores pass through memory.
Selection top_blocks(const TensorArg& q, const BlockScorer& score, std::int64_t keys, std::int64_t count,
                     const TopBlocksOptions& options = {});

}  // namespace lacuna
