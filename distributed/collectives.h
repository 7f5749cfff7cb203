#pragma once

#include <vector>

#include "lacuna/distributed/world.h"

// Ops that every rank calls, in the same order, on tensors of one dtype. The gradients are those of the sum of all the
// ranks' losses, and are collective too: if one rank's walk passes through such an op, every rank's must.

namespace lacuna::distributed {

enum class ReduceOp { sum, mean, max, min };

/// Combines the ranks' tensors, which have one shape, element by element. Whole numbers and booleans add up to i64.
/// In max and min NaN wins, and they have no gradient.
Tensor all_reduce(const TensorArg& x, const World& world, ReduceOp op = ReduceOp::sum);

/// Joins the ranks' tensors along `dim`, where their sizes may differ.
Tensor all_gather(const TensorArg& x, const World& world, int dim = 0);

/// The part along `dim` that World::share gives to this rank, of the sum that all_reduce would find.
Tensor reduce_scatter(const TensorArg& x, const World& world, int dim = 0);

/// A copy of the root's tensor. The others give one of the same shape, whose values are not read.
Tensor broadcast(const TensorArg& x, const World& world, int root = 0);

/// Sends pieces[r] to rank r, and returns the piece that each rank has sent here. Their sizes may differ along `dim`.
std::vector<Tensor> all_to_all(const std::vector<Tensor>& pieces, const World& world, int dim = 0,
                               SourceLocation location = SourceLocation::current());

}  // namespace lacuna::distributed
