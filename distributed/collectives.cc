#include "lacuna/distributed/collectives.h"

#include <array>

#include "lacuna/distributed/detail/turn.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::distributed {

using namespace detail;

Tensor all_reduce(const TensorArg& x, const World& world, ReduceOp op) {
  const OpScope scope("all_reduce", x);
  require_defined(x, "x");
  if (op == ReduceOp::mean) require_float(x, "x");
  constexpr std::array kNames{"sum", "mean", "max", "min"};
  const char* how = kNames.at(static_cast<int>(op));
  return Turn(world.impl(), "all_reduce", text("for the ", how, " of ", outline(x))).reduce(x, op);
}

Tensor all_gather(const TensorArg& x, const World& world, int dim) {
  const OpScope scope("all_gather", x);
  require_defined(x, "x");
  dim = wrap_dim(dim, x.shape());
  const Turn turn(world.impl(), "all_gather", text("of ", outline(x, dim)));
  return turn.gather(x, dim, world.impl()->host().gathered(Shares{x.size(dim)}));
}

Tensor reduce_scatter(const TensorArg& x, const World& world, int dim) {
  const OpScope scope("reduce_scatter", x);
  require_defined(x, "x");
  dim = wrap_dim(dim, x.shape());
  const Turn turn(world.impl(), "reduce_scatter", text("along dim ", dim, " of ", outline(x)));
  return turn.sum_and_scatter(x, dim, even_shares(x.size(dim), world.size()));
}

Tensor broadcast(const TensorArg& x, const World& world, int root) {
  const OpScope scope("broadcast", x);
  require_defined(x, "x");
  require(root >= 0 && root < world.size(), "root must be a rank from 0 to ", world.size() - 1, ", not ", root);
  return Turn(world.impl(), "broadcast", text("from rank ", root, " of ", outline(x))).broadcast(x, root);
}

std::vector<Tensor> all_to_all(const std::vector<Tensor>& pieces, const World& world, int dim,
                               SourceLocation location) {
  const OpScope scope("all_to_all", location);
  require(std::ssize(pieces) == world.size(), "there are ", pieces.size(), " pieces for ", world.size(), " ranks");
  const Tensor outgoing = cat(pieces, dim);
  dim = wrap_dim(dim, outgoing.shape());
  Shares sent;
  for (const Tensor& piece : pieces) sent.push_back(piece.size(dim));
  const Turn turn(world.impl(), "all_to_all", text("of ", outline(outgoing, dim)));
  const Shares received = world.impl()->host().answering(sent);
  return split_with_sizes(turn.exchange(outgoing, dim, sent, received), received, dim);
}

}  // namespace lacuna::distributed
