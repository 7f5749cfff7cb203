#include "lacuna/distributed/detail/turn.h"

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

using distributed::ReduceOp;
using std::int64_t;

namespace {

/// Sees tensors like x as stacks of slices along one dimension. With that one first, each rank's part is in one piece.
class Slices {
 public:
  Slices(const Tensor& x, int dim, DType dtype)
      : dim_(dim), shape_(transposed(x, 0, dim).shape()), options_(dtype, x.device()), result_dtype_(x.dtype()) {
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

DType summed_in(const Tensor& x) { return is_floating_point(x.dtype()) ? compute_dtype(x.dtype()) : x.dtype(); }

}  // namespace

Turn::Turn(std::shared_ptr<Communicator> ranks, const char* name, const std::string& arguments)
    : ranks_(std::move(ranks)), name_(name), number_(ranks_->agree(text(name, " ", arguments))) {}

Turn Turn::for_gradient() const { return {ranks_, name_, text("backward, for collective ", number_)}; }

Tensor Turn::reduce(const Tensor& x, ReduceOp op) const {
  const Tensor in = packed(alias(x), summed_in(x));
  Tensor out = empty_like(in);
  ranks_->carry(x.device(), ranks_->ring_bytes(in), [&](Transport& transport) {
    transport.all_reduce(in, out, op == ReduceOp::mean ? ReduceOp::sum : op);
  });
  if (op == ReduceOp::mean) out = out / ranks_->size;
  GradientRule rule;
  if (op == ReduceOp::sum || op == ReduceOp::mean)
    rule = [*this, op](const RuleContext& c) { return Gradients{for_gradient().reduce(c.grad, op)}; };
  return record(name_, packed(out, x.dtype()), {x}, {}, rule);
}

Tensor Turn::gather(const Tensor& x, int dim, const Shares& shares) const {
  const Slices slices(x, dim, x.dtype());
  const Tensor out = slices.room_for(total_of(shares));
  ranks_->carry(x.device(), slices.bytes(total_of(shares) - x.size(dim)),
                [&](Transport& transport) { transport.all_gather(slices.pack(x), out, slices.in_elements(shares)); });
  return record(name_, slices.unpack(out), {x}, {}, [*this, dim, shares](const RuleContext& c) {
    return Gradients{for_gradient().sum_and_scatter(c.grad, dim, shares)};
  });
}

Tensor Turn::sum_and_scatter(const Tensor& x, int dim, const Shares& shares) const {
  const Slices slices(x, dim, summed_in(x));
  const Tensor out = slices.room_for(shares[ranks_->rank]);
  ranks_->carry(x.device(), slices.bytes(out.size(0)) * (ranks_->size - 1), [&](Transport& transport) {
    transport.reduce_scatter(slices.pack(x), out, slices.in_elements(shares));
  });
  return record(name_, slices.unpack(out), {x}, {}, [*this, dim, shares](const RuleContext& c) {
    return Gradients{for_gradient().gather(c.grad, dim, shares)};
  });
}

Tensor Turn::broadcast(const Tensor& x, int root) const {
  const bool is_root = ranks_->rank == root;
  const Tensor out = is_root ? cloned(x) : empty_like(x);
  ranks_->carry(x.device(), is_root ? 0 : x.numel() * element_size(x.dtype()),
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
  const Tensor out = slices.room_for(total_of(received));
  ranks_->carry(x.device(), slices.bytes(total_of(received) - received[ranks_->rank]), [&](Transport& transport) {
    transport.all_to_all(slices.pack(x), slices.in_elements(sent), out, slices.in_elements(received));
  });
  return record(name_, slices.unpack(out), {x}, {}, [*this, dim, sent, received](const RuleContext& c) {
    return Gradients{for_gradient().exchange(c.grad, dim, received, sent)};
  });
}

}  // namespace lacuna::detail
