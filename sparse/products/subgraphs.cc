// Sparse tensors that are made of others' entries: selections and samples. Their structure is found on the pattern's
// device, and the values follow it by a differentiable gather.

#include <bit>

#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/sorting.h"
#include "lacuna/sparse/pattern/segments.h"
#include "lacuna/sparse/tensors.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna {

using namespace detail;
using std::int32_t;
using std::int64_t;

namespace {

Pattern pattern_of(const Pattern& pattern) { return pattern; }
Pattern pattern_of(const CsrTensor& x) { return x.pattern(); }

/// Some of x's entries in a new pattern. `entries` returns the numbers that they had.
Pattern picked(const Pattern& /*x*/, const Pattern& pattern, const auto& /*entries*/) { return pattern; }
CsrTensor picked(const CsrTensor& x, const Pattern& pattern, const auto& entries) {
  return {pattern, index_select(x.values(), -1, to(entries(), x.device()))};
}

/// As contiguous i64 on the pattern's device.
Tensor list_for(const Pattern& pattern, const Tensor& index) {
  require_one_matrix(pattern);
  require_index(index, "index");
  require(index.dim() == 1, "index must have one dimension, but its shape is ", index.shape());
  checked_pattern_shape({index.numel(), 0});
  return packed(index, {DType::i64, pattern.device()});
}

/// The listed rows of a pattern, or all of them if the list is undefined, with a position for at most so many entries.
struct Rows {
  Rows(const Pattern& pattern, const Tensor& list, int64_t most)
      : listed{entries_of(pattern.impl(), pattern.device()), elements<int64_t>(list)},
        segments(row_segments(pattern.device(), listed, list.defined() ? list.numel() : listed.csr.rows, most)) {
    if (segments.lengths.shortest < 0) require_positions(to(list, Device::cpu()), listed.csr.rows);
  }

  /// Those entries: the first few of each row, or the ones after these skips.
  template <class Sparse>
  Sparse of(const Sparse& x, const Tensor& skips = {}) const {
    const Tensor columns = segments.array(DType::i32);
    const Tensor entries = std::is_same_v<Sparse, CsrTensor> ? segments.array(DType::i64) : Tensor();
    segments.for_positions(
        steps::CopyRows{listed, elements<int32_t>(skips), elements<int32_t>(columns), elements<int64_t>(entries)});
    return picked(x, segments.pattern(columns, listed.csr.width), [&] { return entries; });
  }

  steps::ListedRows listed;
  Segments segments;
};

/// The entries where listed rows cross listed columns. The rows are checked here, and the columns have been, unless
/// they are the same.
template <class Sparse>
Sparse crossing(const Sparse& x, const Tensor& row_list, const Tensor& column_list) {
  const Pattern whole = pattern_of(x);
  const Device device = whole.device();
  const int64_t count = column_list.numel(), width = whole.impl().width;
  const Rows rows(whole, row_list, count);

  // With about one wanted column in each bucket, finding one takes a step or two.
  const auto [wanted, places] = sort(column_list);
  const auto shift = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(width / (2 * count + 1))));
  const Tensor buckets = empty({(width >> shift) + 2}, wanted.options());
  for_items(device, buckets.numel(),
            steps::Bound{elements<int64_t>(wanted), count, int64_t{1} << shift, elements<int64_t>(buckets)});

  const Tensor firsts = rows.segments.array(DType::i32);
  const Segments matches(device, rows.segments.total, [&, sorted = elements<int64_t>(wanted)](int64_t* lengths) {
    rows.segments.for_positions(steps::MatchColumns{rows.listed, sorted, count, elements<int64_t>(buckets), shift,
                                                    elements<int32_t>(firsts), lengths});
  });
  const Tensor columns = matches.array(DType::i32);
  matches.for_positions(
      steps::NumberMatches{elements<int32_t>(firsts), elements<int64_t>(places), elements<int32_t>(columns)});
  const Segments new_rows = matches.grouped(rows.segments.offsets);
  new_rows.sort_each(columns, count);

  const Pattern pattern = new_rows.pattern(columns, count);
  return picked(x, pattern, [&] {
    const Tensor& own_rows = entry_rows(pattern.impl(), device);
    return entries_at(whole.impl(), row_list.defined() ? index_select(row_list, 0, own_rows) : own_rows,
                      index_select(column_list, 0, columns));
  });
}

template <class Sparse>
Sparse selected(const Sparse& x, int dim, const Tensor& index) {
  const int from_end = wrap_dim(dim, x.shape()) - static_cast<int>(x.shape().size());
  require(from_end >= -2, "dim ", dim, " of shape ", x.shape(), " is neither the rows nor the columns");
  const Pattern pattern = pattern_of(x);
  const Tensor list = list_for(pattern, index);
  if (from_end == -2) return Rows(pattern, list, INT64_MAX).of(x);
  // A few columns of a large graph are rows of its transpose, which is kept for the next call.
  const int64_t width = pattern.impl().width;
  if (constexpr int64_t kFewOfMany = 8; width <= pattern.nnz() && list.numel() < width / kFewOfMany)
    return transpose(selected(transpose(x), -2, list));
  return crossing(x, {}, checked_indices(list, "index", width, list.device()));
}

template <class Sparse>
Sparse among(const Sparse& graph, const Tensor& nodes) {
  require(graph.shape()[-2] == graph.shape()[-1], "a graph must be square, not ", graph.shape());
  const Tensor list = list_for(pattern_of(graph), nodes);
  return crossing(graph, list, list);
}

template <class Sparse>
Sparse sampled(const Sparse& graph, const Tensor& nodes, int64_t count, Generator& generator) {
  require(count >= 0, "count must not be negative, but is ", count);
  const Tensor list = list_for(pattern_of(graph), nodes);
  const Rows rows(pattern_of(graph), list, count);
  const Tensor skips = rows.segments.array(DType::i32);
  rows.segments.for_positions(
      steps::DrawSkips{rows.listed, count, RandomStream::draw(generator, list.device()), elements<int32_t>(skips)});
  rows.segments.sort_each(skips, rows.listed.csr.width);
  return rows.of(graph, skips);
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
  return sampled<CsrTensor>(graph, nodes, count, generator);
}

Pattern sample_neighbors(const Pattern& graph, const Tensor& nodes, int64_t count, Generator& generator) {
  const OpScope scope("sample_neighbors");
  return sampled(graph, nodes, count, generator);
}

CompactColumns compact_columns(const Pattern& pattern, const Tensor& kept) {
  const OpScope scope("compact_columns");
  const PatternImpl& self = pattern.impl();
  const Tensor extra = list_for(pattern, kept.defined() ? kept : empty({0}, {DType::i64, self.device}));
  const Csr& csr = self.csr(self.device);
  const Unique used =
      unique(cat({csr.columns, packed(checked_indices(extra, "kept", self.width, self.device), DType::i32)}));
  // The new numbers are in the order of the old, so each row stays sorted.
  const Tensor columns = cloned(narrowed(used.inverse, 0, 0, self.nnz), csr.columns.options());
  return {pattern_with_lengths({self.height, used.values.numel()}, {csr.offsets, columns}, row_lengths(self)),
          packed(used.values, DType::i64), cloned(narrowed(used.inverse, 0, self.nnz, extra.numel()))};
}

}  // namespace lacuna
