#include "lacuna/ops/index.h"

#include "lacuna/engine/detail/running_rule.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/detail/row_gradient.h"
#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna {

using namespace detail;

namespace {

void require_index_for(const Tensor& x, const Tensor& index) {
  require_index(index, "index");
  require_same_device(x, "the input", index, "index");
}

}  // namespace

Pairing Pairing::of_elements(const char* op, const Tensor& x, int dim, const Tensor& index) {
  require_index_for(x, index);
  dim = wrap_dim(dim, x.shape());
  bool fits = index.dim() == x.dim();
  for (int other = 0; fits && other < x.dim(); ++other) fits = other == dim || index.size(other) <= x.size(other);
  require(fits, "index has shape ", index.shape(), ", which does not fit inside ", x.shape(), " apart from dim ", dim);
  Shape table = index.shape();
  table[dim] = x.size(dim);
  return {op, dim, false, table, index.shape()};
}

Pairing Pairing::of_slices(const char* op, const Tensor& x, int dim, const Tensor& index) {
  require_index_for(x, index);
  require(index.dim() == 1, "index must have one dimension, but its shape is ", index.shape());
  Shape picked = x.shape();
  picked[dim = wrap_dim(dim, x.shape())] = index.numel();
  return {op, dim, true, x.shape(), picked};
}

void Pairing::require_source(const Tensor& x, const Tensor& source) const {
  require_alike(x, "x", source, "source");
  require(source.shape() == picked, "source has shape ", source.shape(), ", but x and index call for ", picked);
}

Lookup Pairing::lookup(const Tensor& x, const Tensor& source, const Tensor& positions) const {
  const int64_t outer = product(table, 0, dim), inner = product(table, dim + 1, static_cast<int>(table.size()));
  const int64_t count = by_slice ? positions.numel() : picked[dim];
  return {op,    x.data_ptr(), elements<void>(source), elements<int64_t>(positions), by_slice, outer, table[dim], count,
          inner, x.dtype()};
}

Tensor Pairing::elements_at(const Tensor& x, const Tensor& index) const {
  if (OpTracer* tracer = by_slice && x.numel() > 0 ? tracer_for(picked.numel()) : nullptr)
    return tracer->look_up(op, x, dim, index);
  const Tensor positions = checked_positions(index, table[dim]);
  Tensor out = empty(picked, x.options());
  if (out.numel() > 0) kernels<IndexKernels>(x.device()).gather(lookup(packed(x), out, positions));
  return out;
}

Tensor Pairing::read(const Tensor& x, const Tensor& index) const {
  return record(op, elements_at(x, index), {x}, {index}, [*this](const RuleContext& c) {
    const Tensor so_far = take_gradient_so_far(c, 0);
    return Gradients{add(so_far, c.saved[0], c.grad, so_far.defined() && is_exclusive(so_far))};
  });
}

Tensor Pairing::add(const Tensor& x, const Tensor& index, const Tensor& source, bool may_overwrite) const {
  const Tensor positions = checked_positions(index, table[dim]);
  const bool is_long = piles_up(positions, by_slice ? index.numel() : index.size(dim), source.dtype());
  const TensorOptions wide(is_long ? DType::f64 : compute_dtype(source.dtype()), source.device());
  const Tensor total = may_overwrite ? packed(x, wide) : x.defined() ? cloned(x, wide) : zeros(table, wide);
  if (source.numel() > 0)
    kernels<IndexKernels>(wide.device).scatter_add(lookup(total, packed(source, wide), positions));
  return record(
      by_slice ? "index_add" : "scatter_add", packed(total, source.dtype()), {x, source}, {index},
      [*this](const RuleContext& c) { return Gradients{c.grad, c.needs(1) ? read(c.grad, c.saved[0]) : Tensor()}; });
}

Tensor detail::added_to_zeros(int64_t length, const Tensor& index, const Tensor& terms) {
  Shape table = terms.shape();
  table[0] = length;
  return Pairing{"index_add", 0, true, table, terms.shape()}.add({}, index, terms);
}

Tensor gather(const TensorArg& x, int dim, const Tensor& index) {
  const OpScope scope("gather", x);
  const Pairing pairing = Pairing::of_elements("gather", x, dim, index);
  Tensor table = x;
  for (int at = 0; at < x.dim(); ++at) {
    if (pairing.table[at] < x.size(at)) table = slice(table, at, 0, pairing.table[at]);
  }
  return pairing.read(table, index);
}

Tensor index_select(const TensorArg& x, int dim, const Tensor& index) {
  const OpScope scope("index_select", x);
  return Pairing::of_slices("index_select", x, dim, index).read(x, index);
}

Tensor index_add(const TensorArg& x, int dim, const Tensor& index, const Tensor& source) {
  const OpScope scope("index_add", x);
  const Pairing pairing = Pairing::of_slices("index_add", x, dim, index);
  pairing.require_source(x, source);
  return pairing.add(x, index, source);
}

Tensor embedding(const TensorArg& index, const Tensor& weight, EmbeddingOptions options) {
  const OpScope scope("embedding", index);
  require_index_for(weight, index);
  require(weight.dim() == 2, "weight must be [count, width], but its shape is ", weight.shape());
  if (const DType dtype = options.dtype.value_or(weight.dtype()); dtype != weight.dtype()) {
    require(is_floating_point(dtype), "dtype must be a float type, not ", dtype);
    return fuse_if(!options.sparse && index.device().is_cuda(),
                   [&] { return to(embedding(index, weight, {options.sparse}), dtype); });
  }
  const Pairing pairing{"embedding", 0, true, weight.shape(), concatenated(index.shape(), weight.size(1))};
  if (!options.sparse) return pairing.read(weight, index);
  return record("embedding", pairing.elements_at(weight, index), {weight}, {index}, [pairing](const RuleContext& c) {
    return Gradients{is_grad_enabled() ? pairing.add({}, c.saved[0], c.grad)
                                       : RowGradient::make(pairing.table, {c.saved[0], c.grad})};
  });
}

Tensor take(const TensorArg& x, const std::vector<Tensor>& indices) {
  const OpScope scope("take", x);
  const auto count = static_cast<int>(indices.size());
  require(count > 0 && count <= x.dim(), "there are ", count, " indices, but shape ", x.shape(), " takes from 1 to ",
          x.dim());
  for (const Tensor& index : indices) require_index_for(x, index);
  if (OpTracer* tracer = tracer_for(1)) {
    if (Tensor read = tracer->take(x, indices); read.defined()) return read;
  }
  // Several indices become one, into those dimensions laid end to end. It is -1 where one of them is out of range.
  Tensor position = indices[0];
  if (count > 1) {
    Tensor fits;
    for (int dim = 0; dim < count; ++dim) {
      require_positions(indices[dim], x.size(dim));
      const Tensor index = to(indices[dim], DType::i64);
      const auto size = static_cast<double>(x.size(dim));
      const Tensor is_inside = (index >= 0) & (index < size);
      position = dim == 0 ? index : position * size + index;
      fits = dim == 0 ? is_inside : fits & is_inside;
    }
    position = where(fits, position, -1);
  }
  const Tensor table = count == 1 ? Tensor(x) : flatten(x, 0, count - 1);
  Shape slice = table.shape();
  slice.erase(0);
  return Pairing{"take", 0, true, table.shape(), concatenated(position.shape(), slice)}.read(table, position);
}

}  // namespace lacuna
