// Sparse tensors that are made of others' entries: selections and samples. Their structure is found on the pattern's
// device, and the values follow it by a differentiable gather.

#include <bit>

#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/sorting.h"
#include "lacuna/sparse/pattern/segments.h"
#include "lacuna/sparse/tensors.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna {

using namespace detail;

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
    Tensor entries = std::is_same_v<Sparse, CsrTensor> ? segments.array(DType::i64) : Tensor();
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
  const int64_t count = column_list.numel();
  const Rows rows(whole, row_list, count);
  const int64_t height = rows.segments.raw().count;

  const auto bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(count))) + 2;
  const Tensor links = zeros({count + (int64_t{1} << bits)}, {DType::i32, device});
  const steps::ListedColumns wanted{elements<int64_t>(column_list), count, elements<int32_t>(links) + count,
                                    elements<int32_t>(links), 64 - bits};
  for_items(device, count, wanted);

  const Segments matches(device, height, [&](const Tensor& counts) {
    fill(counts, 0);
    rows.segments.for_positions(steps::MatchColumns{rows.listed, wanted, elements<int64_t>(counts)});
  });
  const Tensor columns = matches.array(DType::i32), written = zeros({height}, column_list.options());
  rows.segments.for_positions(steps::MatchColumns{rows.listed, wanted, elements<int64_t>(written),
                                                  matches.raw().offsets, elements<int32_t>(columns)});
  matches.sort_each(columns, count);
  return picked(x, matches.pattern(columns, count), [&] {
    Tensor entries = matches.array(DType::i64);
    matches.for_positions(
        steps::FindMatches{rows.listed, wanted.list, elements<int32_t>(columns), elements<int64_t>(entries)});
    return entries;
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
  const int64_t items = self.nnz + extra.numel(), word_count = ceil_div(self.width, 32);
  const Tensor columns = empty_like(csr.columns), numbers = empty_like(extra);
  Tensor old_numbers;
  // A bit for each column spares a sort, unless they are so many that they would cost more than the entries do.
  if (constexpr int64_t kMostWordsPerItem = 32; word_count > 0 && word_count <= kMostWordsPerItem * items) {
    const Tensor bits = zeros({1 + word_count}, columns.options());
    const steps::UsedColumns used{entries_of(self, self.device), elements<int64_t>(extra),
                                  elements<uint32_t>(bits) + 1};
    for_items(self.device, items, used);
    const Segments words(self.device, word_count, [&](const Tensor& counts) {
      for_items(self.device, word_count, steps::CountUsed{used.words, elements<int64_t>(counts)});
    });
    if (words.total < 0) checked_indices(extra, "kept", self.width, self.device);
    old_numbers = words.array(DType::i64);
    const int64_t* offsets = words.raw().offsets;
    for_items(self.device, word_count, steps::ListUsed{used.words, offsets, elements<int64_t>(old_numbers)});
    for_items(self.device, items,
              steps::NumberUsed{used, offsets, elements<int32_t>(columns), elements<int64_t>(numbers)});
  } else {
    const Unique used =
        unique(cat({packed(csr.columns, DType::i64), checked_indices(extra, "kept", self.width, self.device)}));
    old_numbers = used.values;
    copy(columns, narrowed(used.inverse, 0, 0, self.nnz));
    copy(numbers, narrowed(used.inverse, 0, self.nnz, extra.numel()));
  }
  // The new numbers are in the order of the old, so each row stays sorted.
  return {pattern_with_lengths({self.height, old_numbers.numel()}, {csr.offsets, columns}, row_lengths(self)),
          old_numbers, numbers};
}

}  // namespace lacuna
