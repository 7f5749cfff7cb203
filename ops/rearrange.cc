#include "lacuna/ops/rearrange.h"

#include <algorithm>
#include <array>

#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna {

using namespace detail;

namespace {

Tensor triangle(std::string_view name, const TensorArg& x, int64_t diagonal, bool is_lower) {
  const OpScope scope(name, x);
  require(x.dim() >= 2, "x must be [..., M, N], not ", x.shape());
  const int64_t rows = x.size(-2), columns = x.size(-1);
  diagonal = std::clamp(diagonal, -rows, columns);
  const Tensor out = empty(x.shape(), x.options());
  if (x.numel() > 0)
    kernels<IndexKernels>(x.device())
        .keep_diagonals(out, packed(x), is_lower ? -rows : diagonal, is_lower ? diagonal : columns);
  return record(name, out, {x}, {}, [name, diagonal, is_lower](const RuleContext& c) {
    return Gradients{triangle(name, c.grad, diagonal, is_lower)};
  });
}

}  // namespace

Tensor flip(const TensorArg& x, const Dims& dims) {
  const OpScope scope("flip", x);
  std::array<bool, kMaxRank> is_listed{};
  Shape strides = x.strides();
  int64_t last = 0;
  for (const int64_t given : dims) {
    const int dim = wrap_dim(given, x.shape());
    require(!std::exchange(is_listed[dim], true), "dims ", dims, " list a dimension twice");
    last += (x.size(dim) - 1) * strides[dim], strides[dim] = -strides[dim];
  }
  return record("flip", cloned(view(x, x.shape(), strides, last)), {x}, {},
                [dims](const RuleContext& c) { return Gradients{flip(c.grad, dims)}; });
}

Tensor roll(const TensorArg& x, int64_t shift, int dim) {
  const OpScope scope("roll", x);
  const int64_t size = x.size(wrap_dim(dim, x.shape())), wrapped = size == 0 ? 0 : (shift % size + size) % size;
  const std::vector<Tensor> parts = split_with_sizes(x, {size - wrapped, wrapped}, dim);
  return cat({parts[1], parts[0]}, dim);
}

Tensor repeat_interleave(const TensorArg& x, int64_t repeats, int dim) {
  const OpScope scope("repeat_interleave", x);
  require(repeats >= 0, "repeats must not be negative, but is ", repeats);
  dim = wrap_dim(dim, x.shape());
  Shape shape = x.shape();
  shape[dim] = Shape(shape[dim], repeats).numel();
  const Tensor slices = reshape(x, {product(x.shape(), 0, dim + 1), 1, product(shape, dim + 1, x.dim())});
  return owning(reshape(clone(expand(slices, {-1, repeats, -1})), shape));
}

Tensor repeat_interleave(const TensorArg& x, const Tensor& repeats, int dim) {
  const OpScope scope("repeat_interleave", x);
  require_index(repeats, "repeats");
  require_same_device(x, "x", repeats, "repeats");
  require(repeats.shape() == Shape(x.size(wrap_dim(dim, x.shape()))), "repeats has shape ", repeats.shape(),
          ", but needs one count for each slice along dim ", dim, " of ", x.shape());
  require(!any(repeats < 0).item<bool>(), "repeats holds a negative count");
  const auto total = sum(to(repeats, DType::f64)).item<double>();
  require(total < 0x1p53, "the counts add up to ", total, ", which is too many");
  // The slice at a place is the number of slices that have ended by then.
  const Tensor ends = cumsum(repeats, 0), blank = zeros({static_cast<int64_t>(total) + 1}, ends.options());
  return index_select(x, dim, cumsum(slice(index_add(blank, 0, ends, ones_like(ends)), 0, 0, -1), 0));
}

Tensor tril(const TensorArg& x, int64_t diagonal) { return triangle("tril", x, diagonal, true); }
Tensor triu(const TensorArg& x, int64_t diagonal) { return triangle("triu", x, diagonal, false); }

}  // namespace lacuna
