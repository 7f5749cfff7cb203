#include "lacuna/ops/copies.h"

#include <algorithm>
#include <cmath>

#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna {

using namespace detail;

namespace {

int64_t checked_sum(int64_t a, int64_t b) {
  int64_t total = 0;
  require(!__builtin_add_overflow(a, b, &total), "a size of ", a, " + ", b, " is too large");
  return total;
}

Tensor joined(const std::vector<Tensor>& pieces, int dim, const Shape& shape) {
  if (OpTracer* tracer = pieces.size() <= OpTracer::kMostPieces ? tracer_for(shape.numel()) : nullptr)
    return tracer->join(pieces, dim, 0, shape);
  Tensor out = empty(shape, pieces[0].options());
  int64_t begin = 0;
  for (const Tensor& piece : pieces) {
    copy(narrowed(out, dim, begin, piece.size(dim)), piece);
    begin += piece.size(dim);
  }
  return out;
}

}  // namespace

Tensor clone(const TensorArg& x) {
  const OpScope scope("clone", x);
  return record("clone", converted(x, x.options()), {x}, {}, [](const RuleContext& c) { return Gradients{c.grad}; });
}

Tensor contiguous(const TensorArg& x) {
  const OpScope scope("contiguous", x);
  return x.is_contiguous() ? Tensor(x) : clone(x);
}

Tensor to(const TensorArg& x, DType dtype) {
  const OpScope scope("to", x);
  return to(x, TensorOptions(dtype, x.device()));
}

Tensor to(const TensorArg& x, Device device) {
  const OpScope scope("to", x);
  return to(x, TensorOptions(x.dtype(), device));
}

Tensor to(const TensorArg& x, TensorOptions options) {
  const OpScope scope("to", x);
  if (x.dtype() == options.dtype && x.device() == options.device) return x;
  return record("to", converted(x, options), {x}, {},
                [original = x.options()](const RuleContext& c) { return Gradients{to(c.grad, original)}; });
}

Tensor cat(const std::vector<Tensor>& tensors, int dim, SourceLocation location) {
  const OpScope scope("cat", location);
  require(!tensors.empty(), "there are no tensors to join");
  Shape shape = tensors[0].shape();
  dim = wrap_dim(dim, shape);
  std::vector<int64_t> sizes;
  int64_t total = 0;
  for (const Tensor& piece : tensors) {
    require_alike(tensors[0], "the first tensor", piece, "another");
    if (piece.dim() > dim) shape[dim] = piece.size(dim);
    require(piece.shape() == shape, "shapes ", tensors[0].shape(), " and ", piece.shape(), " differ outside dim ", dim);
    sizes.push_back(piece.size(dim));
    total = checked_sum(total, piece.size(dim));
  }
  shape[dim] = total;
  return record("cat", joined(tensors, dim, shape), tensors, {},
                [sizes, dim](const RuleContext& c) { return split_with_sizes(c.grad, sizes, dim); });
}

Tensor stack(const std::vector<Tensor>& tensors, int dim, SourceLocation location) {
  const OpScope scope("stack", location);
  std::vector<Tensor> layers;
  for (const Tensor& layer : tensors) {
    require(layer.shape() == tensors[0].shape(), "shapes ", tensors[0].shape(), " and ", layer.shape(), " differ");
    layers.push_back(unsqueeze(layer, dim));
  }
  return cat(layers, dim);
}

Tensor pad(const TensorArg& x, const std::vector<int64_t>& widths, double value) {
  const OpScope scope("pad", x);
  require(widths.size() % 2 == 0 && widths.size() / 2 <= x.shape().size(), widths.size(),
          " widths are not a (before, after) pair for some of the dimensions of shape ", x.shape());
  const auto pairs = static_cast<int>(widths.size() / 2);
  const auto cut = [&](int i) { return -std::clamp<int64_t>(widths[i], -INT64_MAX, 0); };
  Shape shape = x.shape();
  Tensor kept = x;
  for (int i = 0, dim = -1; i < 2 * pairs; i += 2, --dim) {
    require(cut(i) <= shape[dim] - cut(i + 1), "widths ", widths[i], " and ", widths[i + 1], " crop more than dim ",
            dim, " of shape ", x.shape(), " has");
    kept = narrowed(kept, dim, cut(i), shape[dim] - cut(i) - cut(i + 1));
    shape[dim] = checked_sum(checked_sum(shape[dim], widths[i]), widths[i + 1]);
  }
  require_representable(value, x.dtype());
  const Tensor out = kept.shape() == shape ? empty(shape, x.options()) : full(shape, value, x.options());
  Tensor middle = out;
  for (int i = 0, dim = -1; i < 2 * pairs; i += 2, --dim) {
    middle = narrowed(middle, dim, std::max<int64_t>(widths[i], 0), kept.size(dim));
  }
  copy(middle, kept);
  std::vector<int64_t> undone = widths;
  for (int64_t& width : undone) width = -width;
  const auto asked_for = allow_anomalies(!std::isfinite(value));
  return record("pad", out, {x}, {}, [undone](const RuleContext& c) { return Gradients{pad(c.grad, undone)}; });
}

}  // namespace lacuna
