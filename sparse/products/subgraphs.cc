// Sparse tensors that are made of others' rows: selections, samples, and the product of two. Their structure is found
// on the CPU, and the values follow it by a differentiable gather.

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/counting.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/rearrange.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/select.h"
#include "lacuna/ops/sorting.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/elementwise.h"
#include "lacuna/sparse/pattern/csr.h"
#include "lacuna/sparse/products.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

Tensor at(const Tensor& list, const Tensor& positions) { return index_select(list, -1, to(positions, list.device())); }

/// Some of a pattern's entries, in rows of their own.
struct Picked {
  Pattern pattern_on(Device device) const {
    return Pattern::from_csr(to(pad(cumsum(lengths, 0), {1, 0}), device), to(columns, device),
                             {lengths.numel(), width});
  }
  CsrTensor from(const CsrTensor& x) const { return {pattern_on(x.pattern().device()), at(x.values(), entries)}; }
  Pattern from(const Pattern& pattern) const { return pattern_on(pattern.device()); }

  Tensor lengths, entries, columns;
  int64_t width;
};

Pattern pattern_of(const Pattern& pattern) { return pattern; }
Pattern pattern_of(const CsrTensor& x) { return x.pattern(); }

void require_one_matrix(const Pattern& pattern) {
  require(pattern.shape().size() == 2, "the pattern must be one matrix, but its shape is ", pattern.shape());
}

Picked rows_of(const Pattern& pattern, const Tensor& index) {
  require_one_matrix(pattern);
  require_index(index, "index");
  const Csr& csr = pattern.impl().csr(Device::cpu());
  const Tensor begins = at(csr.offsets[{0, -1}], index), lengths = at(csr.offsets[{1, INT64_MAX}], index) - begins;
  const Tensor shifts = repeat_interleave(begins + lengths - cumsum(lengths, 0), lengths, 0);
  const Tensor entries = arange(shifts.numel()) + shifts;
  return {lengths, entries, at(csr.columns, entries), pattern.shape()[1]};
}

template <class Sparse>
Sparse selected(const Sparse& x, int dim, const Tensor& index) {
  const int from_end = wrap_dim(dim, x.shape()) - static_cast<int>(x.shape().size());
  require(from_end >= -2, "dim ", dim, " of shape ", x.shape(), " is neither the rows nor the columns");
  return from_end == -2 ? rows_of(pattern_of(x), index).from(x) : transpose(selected(transpose(x), -2, index));
}

template <class Sparse>
Sparse among(const Sparse& graph, const Tensor& nodes) {
  require(graph.shape()[-2] == graph.shape()[-1], "a graph must be square, not ", graph.shape());
  return selected(selected(graph, -2, nodes), -1, nodes);
}

Picked sample_of(const Pattern& graph, const Tensor& nodes, int64_t count, Generator& generator) {
  require(count >= 0, "count must not be negative, but is ", count);
  const auto most = static_cast<double>(std::min<int64_t>(count, INT32_MAX));
  const Picked all = rows_of(graph, nodes);
  const Tensor rows = repeat_interleave(arange(nodes.numel()), all.lengths, 0);
  // Each row is shuffled, and then keeps its first few.
  const Tensor shuffled = argsort(rows * 0x1p32 + randint(0, int64_t{1} << 32, rows.shape(), generator));
  const Tensor is_early = arange(rows.numel()) - at(cumsum(all.lengths, 0) - all.lengths, rows) < most;
  const Tensor kept = sort(at(shuffled, flatten(nonzero(is_early)))).values;
  return {clamp(all.lengths, 0, most), at(all.entries, kept), at(all.columns, kept), all.width};
}

}  // namespace

CsrTensor index_select(const CsrArg& x, int dim, const Tensor& index) {
  const OpScope scope("index_select", x);
  return selected<CsrTensor>(x, dim, index);
}

Pattern index_select(const Pattern& pattern, int dim, const Tensor& index) {
  const OpScope scope("index_select");
  return selected(pattern, dim, index);
}

CsrTensor subgraph(const CsrArg& graph, const Tensor& nodes) {
  const OpScope scope("subgraph", graph);
  return among<CsrTensor>(graph, nodes);
}

Pattern subgraph(const Pattern& graph, const Tensor& nodes) {
  const OpScope scope("subgraph");
  return among(graph, nodes);
}

CsrTensor sample_neighbors(const CsrArg& graph, const Tensor& nodes, int64_t count, Generator& generator) {
  const OpScope scope("sample_neighbors", graph);
  return sample_of(graph.pattern(), nodes, count, generator).from(graph);
}

Pattern sample_neighbors(const Pattern& graph, const Tensor& nodes, int64_t count, Generator& generator) {
  const OpScope scope("sample_neighbors");
  return sample_of(graph, nodes, count, generator).from(graph);
}

CsrTensor matmul(const CsrArg& a, const CsrTensor& b) {
  const OpScope scope("matmul", a);
  require_float(a.values(), "a");
  require_alike(a.values(), "a", b.values(), "b");
  require_one_matrix(a.pattern());
  require(a.shape()[-1] == b.shape()[-2], "shapes ", a.shape(), " and ", b.shape(), " cannot be multiplied");
  // Each entry of a meets the row of b that its column names.
  const Picked met = rows_of(b.pattern(), a.pattern().impl().csr(Device::cpu()).columns);
  const Tensor own = repeat_interleave(arange(a.nnz()), met.lengths, 0);
  const Tensor rows = at(entry_rows(a.pattern().impl(), a.device()), own);
  const Tensor products = at(widened(a.values()), own) * at(widened(b.values()), met.entries);
  return to(CsrTensor::from_coo(rows, to(met.columns, rows.options()), products, {a.shape()[-2], met.width}),
            a.dtype());
}

}  // namespace lacuna
