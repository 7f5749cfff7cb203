#pragma once

#include "lacuna/sparse/quadtree.h"

namespace lacuna::detail {

/// What a level hands to the next. Each is [B, rows, columns, H, ...] on its grid of queries.
struct LevelResult {
  Tensor message;
  Tensor weights;  ///< Of the keys that each query kept, best first.
  Tensor tokens;   ///< Their first children's numbers.
};

/// One fused node, with checked arguments in a compute dtype. `parent` is undefined at the coarsest level.
LevelResult attend_level(const QuadTreeLevel& level, const LevelResult& parent, const Tensor& bias, std::int64_t topk,
                         bool splits_weight);

/// x [B, rows, columns, ...] with each cell as 2 x 2 cells, and the mean of each 2 x 2.
Tensor doubled(const Tensor& x);
Tensor halved(const Tensor& x);

}  // namespace lacuna::detail
