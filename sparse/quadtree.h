#pragma once

#include <vector>

#include "lacuna/tensor/call.h"

// QuadTree attention (Tang, Zhang, Zhu and Tan, 2022). At the coarsest level each query attends to every key. At each
// finer one it attends only to the four children of each key that its parent ranked among its top k.

namespace lacuna {

/// The products of q [B, N, F, H, D] with the keys of k [B, M, H, D] that `index` lists: [B, N, F, C, H], unscaled.
/// The index is [B, N, C, H] if the F siblings share their keys, and [B, N, F, C, H] if not.
Tensor quadtree_scores(const TensorArg& q, const Tensor& k, const Tensor& index);
/// The values of v [B, M, H, D] that `index` lists, summed with weights [B, N, F, C, H]: [B, N, F, H, D].
Tensor quadtree_aggregate(const TensorArg& weights, const Tensor& v, const Tensor& index);

/// Each is [B, rows, columns, H, D]. The queries' grid may differ from that of the keys and values, and v may have
/// another D. Levels are listed coarsest first, and each grid is twice the one before.
struct QuadTreeLevel {
  Tensor q = {};
  Tensor k = {};
  Tensor v = {};
};

/// The levels that 2 x 2 means make of the finest, whose grids must be multiples of 2^(count - 1).
std::vector<QuadTreeLevel> quadtree_pyramid(const TensorArg& q, const Tensor& k, const Tensor& v, int count);

// `topk` has an entry for each level but the finest. One that is more than a level's candidates keeps them all.
// The result is on the finest grid of queries.

/// Variant A: a kept key's weight is shared out among its children, so the weights of all levels add up to 1.
Tensor quadtree_attention_a(const std::vector<QuadTreeLevel>& levels, const std::vector<int>& topk,
                            SourceLocation location = SourceLocation::current());

/// Each list is empty, or has one tensor for each level. All may be learned.
struct QuadTreeOptions {
  /// [H * D, 3, 3] and [H * D]: a depthwise convolution of the level's values (LePE), added to its message.
  /// The two grids must be the same.
  std::vector<Tensor> position_filters = {};
  std::vector<Tensor> position_filter_biases = {};
  /// [H, 2 Y + 1, 2 X + 1]: added to the scaled scores, by the key's row and column less the query's. The middle is for
  /// no offset, and offsets beyond Y or X take the edge.
  std::vector<Tensor> position_biases = {};
};

/// Variant B: each level has a softmax of its own, and softmax(level_logits) mixes their messages.
Tensor quadtree_attention_b(const std::vector<QuadTreeLevel>& levels, const std::vector<int>& topk,
                            const Tensor& level_logits, const QuadTreeOptions& options = {},
                            SourceLocation location = SourceLocation::current());

}  // namespace lacuna
