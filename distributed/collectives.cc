#include "lacuna/distributed/collectives.h"

#include <array>
#include <limits>

#include "lacuna/distributed/detail/turn.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/views.h"
#include "lacuna/ops/where.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

using distributed::ReduceOp;

namespace {

/// Moving so many bytes takes far longer than one more meeting of the ranks.
constexpr int64_t kLarge = 1 << 20;

DType widened_for_sums(const Tensor& x) { return is_floating_point(x.dtype()) ? compute_dtype(x.dtype()) : DType::i64; }

/// Floating-point numbers go back to their dtype, and whole numbers stay as they travelled.
DType result_dtype(const Tensor& x, DType travelled) { return is_floating_point(x.dtype()) ? x.dtype() : travelled; }

/// Sees tensors like x as stacks of slices along one dimension. With that one first, each rank's part is in one piece.
class Slices {
 public:
  Slices(const Tensor& x, int dim, DType dtype)
      : dim_(dim),
        shape_(transposed(x, 0, dim).shape()),
        options_(dtype, x.device()),
        result_dtype_(result_dtype(x, dtype)) {
    shape_[0] = 1;
  }

  Tensor pack(const Tensor& x) const { return packed(transposed(x, 0, dim_), options_); }
  Tensor unpack(const Tensor& stack) const { return owning(packed(transposed(stack, 0, dim_), result_dtype_)); }
  Tensor room_for(int64_t count) const {
    Shape shape = shape_;
    shape[0] = count;
    return empty(shape, options_);
  }

  int64_t bytes(int64_t count) const { return count * shape_.numel() * element_size(options_.dtype); }
  Shares in_elements(Shares shares) const {
    for (int64_t& share : shares) share *= shape_.numel();
    return shares;
  }

 private:
  int dim_;
  Shape shape_;
  TensorOptions options_;
  DType result_dtype_;
};

}  // namespace

Turn::Turn(std::shared_ptr<Communicator> ranks, const char* name, const std::string& arguments)
    : ranks_(std::move(ranks)), name_(name), number_(ranks_->agree(text(name, " ", arguments))) {}

Turn Turn::for_gradient() const { return {ranks_, name_, text("backward, for collective ", number_)}; }

void Turn::carry(Device device, int64_t incoming_bytes, bool may_be_large, const std::function<void()>& prepare,
                 const std::function<void(Transport&)>& transfer) const {
  if (may_be_large) ranks_->share_failure(prepare);
  ranks_->carry(device, incoming_bytes, [&](Transport& transport) {
    if (!may_be_large) prepare();
    transfer(transport);
  });
}

Tensor Turn::reduce(const Tensor& x, ReduceOp op) const {
  const bool adds = op == ReduceOp::sum || op == ReduceOp::mean, is_float = is_floating_point(x.dtype());
  const DType dtype = adds || is_float ? widened_for_sums(x) : x.dtype();
  // Whether MPI's and NCCL's max and min keep a NaN depends on which rank has it, so NaNs are found apart.
  const bool tracks_nans = is_float && !adds;
  const int64_t bytes = x.numel() * (element_size(dtype) + (tracks_nans ? 1 : 0));
  Tensor in, out, own_nans, nans;
  const auto prepare = [&] {
    in = packed(alias(x), dtype);
    out = empty_like(in);
    if (!tracks_nans) return;
    own_nans = isnan(in);
    nans = empty_like(own_nans);
  };
  carry(x.device(), ranks_->ring_bytes(bytes), bytes >= kLarge, prepare, [&](Transport& transport) {
    transport.all_reduce(in, out, adds ? ReduceOp::sum : op);
    if (tracks_nans) transport.all_reduce(own_nans, nans, ReduceOp::max);
  });
  if (tracks_nans) out = masked_fill(out, nans, std::numeric_limits<double>::quiet_NaN());
  if (op == ReduceOp::mean) out = out / ranks_->size;
  GradientRule rule;
  if (adds) rule = [*this, op](const RuleContext& c) { return Gradients{for_gradient().reduce(c.grad, op)}; };
  return record(name_, packed(out, result_dtype(x, dtype)), {x}, {}, rule);
}

Tensor Turn::gather(const Tensor& x, int dim, const Shares& shares) const {
  const Slices slices(x, dim, x.dtype());
  Tensor in, out;
  carry(
      x.device(), slices.bytes(total_of(shares) - x.size(dim)), slices.bytes(total_of(shares)) >= kLarge,
      [&] { in = slices.pack(x), out = slices.room_for(total_of(shares)); },
      [&](Transport& transport) { transport.all_gather(in, out, slices.in_elements(shares)); });
  return record(name_, slices.unpack(out), {x}, {}, [*this, dim, shares](const RuleContext& c) {
    return Gradients{for_gradient().sum_and_scatter(c.grad, dim, shares)};
  });
}

Tensor Turn::sum_and_scatter(const Tensor& x, int dim, const Shares& shares) const {
  const Slices slices(x, dim, widened_for_sums(x));
  const int64_t share = shares[ranks_->rank];
  Tensor in, out;
  carry(
      x.device(), slices.bytes(share) * (ranks_->size - 1), slices.bytes(x.size(dim)) >= kLarge,
      [&] { in = slices.pack(x), out = slices.room_for(share); },
      [&](Transport& transport) { transport.reduce_scatter(in, out, slices.in_elements(shares)); });
  return record(name_, slices.unpack(out), {x}, {}, [*this, dim, shares](const RuleContext& c) {
    return Gradients{for_gradient().gather(c.grad, dim, shares)};
  });
}

Tensor Turn::broadcast(const Tensor& x, int root) const {
  const bool is_root = ranks_->rank == root;
  const int64_t bytes = x.numel() * element_size(x.dtype());
  Tensor out;
  carry(
      x.device(), is_root ? 0 : bytes, bytes >= kLarge, [&] { out = is_root ? cloned(x) : empty_like(x); },
      [&](Transport& transport) { transport.broadcast(out, root); });
  return record(name_, out, {x}, {}, [*this, root, is_root](const RuleContext& c) {
    // The root's share is everything. The others' zeros stay on the tape, so that all walk back the same way.
    Shares shares(ranks_->size);
    shares[root] = c.grad.numel();
    const Tensor total = for_gradient().sum_and_scatter(reshape(c.grad, c.grad.numel()), 0, shares);
    return Gradients{reshape(is_root ? total : pad(total, {0, shares[root]}), c.grad.shape())};
  });
}

Tensor Turn::exchange(const Tensor& x, int dim, const Shares& sent, const Shares& received) const {
  const Slices slices(x, dim, x.dtype());
  Tensor in, out;
  // No rank knows how large the others' pieces are.
  carry(
      x.device(), slices.bytes(total_of(received) - received[ranks_->rank]), true,
      [&] { in = slices.pack(x), out = slices.room_for(total_of(received)); },
      [&](Transport& transport) {
        transport.all_to_all(in, slices.in_elements(sent), out, slices.in_elements(received));
      });
  return record(name_, slices.unpack(out), {x}, {}, [*this, dim, sent, received](const RuleContext& c) {
    return Gradients{for_gradient().exchange(c.grad, dim, received, sent)};
  });
}

}  // namespace lacuna::detail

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
