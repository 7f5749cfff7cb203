#include "lacuna/ops/views.h"

#include <algorithm>

#include "lacuna/engine/detail/gradient_sum.h"
#include "lacuna/observers/detail/cuts.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna {

using namespace detail;

namespace {

/// Attention leaves the gradients of q, k and v side by side if it found them so, and then they need no copy.
Tensor rejoined(const std::vector<Tensor>& pieces, int dim) {
  const TensorImpl& first = impl(pieces[0]);
  int64_t size = 0;
  for (const Tensor& piece : pieces) {
    const TensorImpl& own = impl(piece);
    if (is_grad_enabled() || own.storage != first.storage || own.strides != first.strides ||
        own.offset != first.offset + size * first.strides[dim])
      return cat(pieces, dim);
    size += own.shape[dim];
  }
  return narrowed(pieces[0], dim, 0, size);
}

Shape with_inferred_size(const Shape& wanted, const Tensor& x) {
  Shape shape = wanted;
  if (const auto* unknown = std::ranges::find(wanted, -1); unknown != wanted.end()) {
    require(std::ranges::count(wanted, -1) == 1, "only one size may be -1, but the shape is ", wanted);
    const auto dim = static_cast<int>(unknown - wanted.begin());
    shape[dim] = 1;
    const int64_t known = shape.numel();
    require(known > 0, "the -1 in ", wanted, " could be any size, since another is 0");
    shape[dim] = x.numel() / known;
  }
  require(shape.numel() == x.numel(), "shape ", x.shape(), " has ", x.numel(), " elements, which do not fit ", wanted);
  return shape;
}

struct Steps {
  int dim;
  int64_t begin;
  int64_t count;
  int64_t step;

  Place place_in(const Shape& whole, Shape strides) const {
    const int64_t offset = begin * strides[dim];
    if (count > 1) strides[dim] *= step;
    return {whole, strides, offset};
  }

  Tensor view_of(const Tensor& x) const {
    Place place = place_in(x.shape(), x.strides());
    place.whole[dim] = count;
    return view(x, place.whole, place.strides, place.offset);
  }
};

Tensor take_steps(const Tensor& x, const Steps& steps);

/// The adjoint of take_steps: x's elements at those steps of a tensor of zeros.
Tensor put_steps(const Tensor& x, const Steps& steps, const Shape& shape) {
  // A fused kernel writes the zeros too, which only a large share of the whole repays.
  constexpr int64_t kLeastShare = 16;
  OpTracer* tracer = steps.step == 1 && steps.count >= shape[steps.dim] / kLeastShare ? tracer_for(x.numel()) : nullptr;
  if (tracer == nullptr && !is_grad_enabled())
    return placed_gradient(x, steps.place_in(shape, contiguous_strides(shape)));
  const Tensor out = tracer != nullptr ? tracer->join({x}, steps.dim, steps.begin, shape) : zeros(shape, x.options());
  if (tracer == nullptr) copy(steps.view_of(out), x);
  return record("slice_backward", out, {x}, {},
                [steps](const RuleContext& c) { return Gradients{take_steps(c.grad, steps)}; });
}

Tensor take_steps(const Tensor& x, const Steps& steps) {
  return record("slice", steps.view_of(x), {x}, {}, [steps, shape = x.shape()](const RuleContext& c) {
    return Gradients{put_steps(c.grad, steps, shape)};
  });
}

}  // namespace

Tensor reshape(const TensorArg& x, const Shape& shape) {
  const OpScope scope("reshape", x);
  return record("reshape", reshaped(x, with_inferred_size(shape, x)), {x}, {},
                [original = x.shape()](const RuleContext& c) { return Gradients{reshape(c.grad, original)}; });
}

Tensor flatten(const TensorArg& x, int first, int last) {
  const OpScope scope("flatten", x);
  Shape shape = x.dim() == 0 ? Shape(1) : x.shape();
  const int from = wrap_dim(first, shape), to = wrap_dim(last, shape);
  require(from <= to, "dim ", first, " comes after dim ", last, " in shape ", shape);
  shape[to] = product(shape, from, to + 1);
  for (int dim = from; dim < to; ++dim) shape.erase(from);
  return reshape(x, shape);
}

Tensor unsqueeze(const TensorArg& x, int dim) {
  const OpScope scope("unsqueeze", x);
  Shape shape = x.shape();
  require(dim >= -x.dim() - 1 && dim <= x.dim(), "dim ", dim, " is out of range for shape ", shape);
  shape.insert(dim, 1);
  return reshape(x, shape);
}

Tensor squeeze(const TensorArg& x, int dim) {
  const OpScope scope("squeeze", x);
  Shape shape = x.shape();
  require(shape[wrap_dim(dim, shape)] == 1, "dim ", dim, " of shape ", shape, " does not have size 1");
  shape.erase(dim);
  return reshape(x, shape);
}

Tensor transpose(const TensorArg& x, int a, int b) {
  const OpScope scope("transpose", x);
  return record("transpose", transposed(x, wrap_dim(a, x.shape()), wrap_dim(b, x.shape())), {x}, {},
                [a, b](const RuleContext& c) { return Gradients{transpose(c.grad, a, b)}; });
}

Tensor permute(const TensorArg& x, const Dims& order) {
  const OpScope scope("permute", x);
  require(order.size() == x.shape().size(), "the order ", order, " does not list every dimension of shape ", x.shape());
  Dims inverse(std::vector<int>(order.size(), -1));
  for (int to = 0; to < x.dim(); ++to) {
    const int from = wrap_dim(order[to], x.shape());
    require(inverse[from] == -1, "the order ", order, " lists dimension ", from, " twice");
    inverse[from] = to;
  }
  return record("permute", permuted(x, order), {x}, {},
                [inverse](const RuleContext& c) { return Gradients{permute(c.grad, inverse)}; });
}

Tensor expand(const TensorArg& x, const Shape& shape) {
  const OpScope scope("expand", x);
  Shape wanted = shape;
  for (int dim = -std::min(x.dim(), static_cast<int>(shape.size())); dim < 0; ++dim) {
    if (wanted[dim] == -1) wanted[dim] = x.size(dim);
  }
  require_broadcasts_to(x.shape(), "x", wanted);
  return record("expand", broadcast(x, wanted), {x}, {},
                [original = x.shape()](const RuleContext& c) { return Gradients{sum_to(c.grad, original)}; });
}

Tensor slice(const TensorArg& x, int dim, int64_t begin, int64_t end, int64_t step) {
  const OpScope scope("slice", x);
  dim = wrap_dim(dim, x.shape());
  require(step > 0, "step must be positive, not ", step);
  const auto bounded = [size = x.size(dim)](int64_t at) {
    return std::clamp<int64_t>(at < 0 ? at + size : at, 0, size);
  };
  const int64_t length = bounded(end) - bounded(begin);
  return take_steps(x, {dim, bounded(begin), length > 0 ? (length - 1) / step + 1 : 0, step});
}

Tensor select(const TensorArg& x, int dim, int64_t index) {
  const OpScope scope("select", x);
  dim = wrap_dim(dim, x.shape());
  const int64_t size = x.size(dim);
  require(index >= -size && index < size, "index ", index, " is out of range for dim ", dim, " of shape ", x.shape());
  return squeeze(take_steps(x, {dim, index < 0 ? index + size : index, 1, 1}), dim);
}

// tensor/ declares it, but cannot record.
Tensor Tensor::operator[](const Subscript& subscript) const {
  const TensorArg x(*this, {subscript.file, subscript.line});
  return subscript.is_range ? slice(x, 0, subscript.begin, subscript.end, subscript.step)
                            : select(x, 0, subscript.begin);
}

std::vector<Tensor> split(const TensorArg& x, int64_t size, int dim) {
  const OpScope scope("split", x);
  require(size > 0, "size must be positive, not ", size);
  const int64_t length = x.size(wrap_dim(dim, x.shape()));
  require_memory(Device::cpu(), length / size, sizeof(TensorImpl));
  std::vector<int64_t> sizes(length / size, size);
  if (length % size != 0 || length == 0) sizes.push_back(length % size);
  return split_with_sizes(x, sizes, dim);
}

std::vector<Tensor> split_with_sizes(const TensorArg& x, const std::vector<int64_t>& sizes, int dim) {
  const OpScope scope("split_with_sizes", x);
  dim = wrap_dim(dim, x.shape());
  std::vector<Tensor> pieces;
  int64_t begin = 0;
  for (const int64_t size : sizes) {
    require(size >= 0 && size <= x.size(dim) - begin, "a piece of size ", size, " at ", begin, " does not fit dim ",
            dim, " of shape ", x.shape());
    pieces.push_back(narrowed(x, dim, begin, size));
    begin += size;
  }
  require(begin == x.size(dim), "the sizes add up to ", begin, ", not to dim ", dim, " of shape ", x.shape());
  return record("split", pieces, {x}, {}, [dim](const RuleContext& c) { return Gradients{rejoined(c.grads, dim)}; });
}

std::vector<Tensor> unbind(const TensorArg& x, int dim) {
  const OpScope scope("unbind", x);
  dim = wrap_dim(dim, x.shape());
  require_memory(Device::cpu(), x.size(dim), sizeof(TensorImpl));
  Shape shape = x.shape(), strides = x.strides();
  const int64_t step = strides[dim];
  shape.erase(dim), strides.erase(dim);
  std::vector<Tensor> pieces(x.size(dim));
  for (int64_t i = 0; i < std::ssize(pieces); ++i) pieces[i] = view(x, shape, strides, i * step);
  return record("unbind", std::move(pieces), {x}, {},
                [dim](const RuleContext& c) { return Gradients{stack(c.grads, dim)}; });
}

Tensor detach(const TensorArg& x) {
  const OpScope scope("detach", x);
  Tensor out = alias(x);
  impl(out).is_detached = true;
  impl(out).cuts = x.requires_grad()
                       ? with_cut(impl(x).cuts, {CutKind::detach, current_call().location, impl(x).slot->leaves})
                       : impl(x).cuts;
  return out;
}

}  // namespace lacuna
