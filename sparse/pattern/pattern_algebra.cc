// Patterns made from other patterns.

#include <algorithm>

#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/counting.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/pattern.h"
#include "lacuna/sparse/pattern/batch_indexer.h"
#include "lacuna/sparse/pattern/segments.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

/// The rows of a pattern as if it were expanded to a shape.
class BroadcastRows {
 public:
  BroadcastRows(const Pattern& pattern, const Shape& shape)
      : runs_(pattern.impl().runs()),
        matrix_(leading(pattern.shape(), 2), leading(shape, 2)),
        height_(shape[-2]),
        same_(pattern.shape() == shape) {}

  RunRow operator[](int64_t row) const { return runs_[same_ ? row : matrix_(row / height_) * height_ + row % height_]; }

 private:
  const RunRows& runs_;
  BatchIndexer matrix_;
  int64_t height_;
  bool same_;
};

/// The union or the intersection of two graphs of one shape, on a GPU.
Pattern merged_lists(const PatternImpl& a, const PatternImpl& b, bool is_union, Device device) {
  const NoCapture outside;  // The result is a constant, as a plan is.
  const Tensor &rows = entry_rows(a, device), &columns = a.csr(device).columns;
  if (is_union)
    return Pattern::from_coo(cat({rows, entry_rows(b, device)}), cat({columns, b.csr(device).columns}), a.shape);
  const Tensor shared = flatten(nonzero(entries_at(b, rows, columns) >= 0));
  return Pattern::from_coo(index_select(rows, 0, shared), index_select(columns, 0, shared), a.shape);
}

Pattern merge(std::string_view name, const Pattern& a, const Pattern& b, void (RunRows::*add)(RunRow, RunRow)) {
  const OpScope scope(name);
  require(a.impl().height == b.impl().height && a.impl().width == b.impl().width, "the patterns have shapes ",
          a.shape(), " and ", b.shape());
  const Shape shape =
      concatenated(broadcast_shapes(leading(a.shape(), 2), leading(b.shape(), 2)), {a.impl().height, a.impl().width});
  checked_pattern_shape(shape);
  const Device device = a.device().is_cuda() ? a.device() : b.device();
  const Positions positions = a.positions().with(b.positions());
  if ((a.impl().is_listed_on_a_gpu() || b.impl().is_listed_on_a_gpu()) && a.shape() == b.shape() &&
      !a.impl().is_structured() && !b.impl().is_structured())
    return merged_lists(a.impl(), b.impl(), add == &RunRows::add_union, device).at(positions);
  const BroadcastRows first(a, shape), second(b, shape);
  return sized_pattern_by_rows(
             shape, [&](RunRows& runs, int64_t row) { (runs.*add)(first[row], second[row]); }, device)
      .at(positions);
}

Pattern with_same_entries(const Pattern& pattern, const Shape& shape, Device device) {
  const PatternImpl& self = pattern.impl();
  return (self.is_structured() ? make_pattern(shape, self.runs(), device) : make_pattern(shape, self.csr(device)))
      .at(pattern.positions());
}

}  // namespace

Pattern operator&(const Pattern& a, const Pattern& b) { return merge("&", a, b, &RunRows::add_intersection); }
Pattern operator|(const Pattern& a, const Pattern& b) { return merge("|", a, b, &RunRows::add_union); }

Pattern operator~(const Pattern& pattern) {
  const OpScope scope("~");
  const RunRows& present = pattern.impl().runs();
  return sized_pattern_by_rows(
             pattern.shape(),
             [&](RunRows& runs, int64_t row) { runs.add_complement(present[row], pattern.impl().width); },
             pattern.device())
      .at(pattern.positions());
}

Pattern slice(const Pattern& pattern, int dim, int64_t begin, int64_t end) {
  const OpScope scope("slice");
  Shape shape = pattern.shape();
  dim = wrap_dim(dim, shape);
  const int last = static_cast<int>(shape.size()) - 1;
  const int64_t size = shape[dim];
  const auto bounded = [&](int64_t at) { return std::clamp<int64_t>(at < 0 ? at + size : at, 0, size); };
  const int64_t first = bounded(begin), length = shape[dim] = std::max<int64_t>(bounded(end) - first, 0);

  const RunRows& whole = pattern.impl().runs();
  const int64_t inner = dim == last ? 1 : product(shape, dim + 1, last);
  const auto fill = [&](RunRows& runs, int64_t row) {
    if (dim < last) return runs.add(whole[(row / (length * inner) * size + first) * inner + row % (length * inner)]);
    for (const Run run : whole[row]) {
      const Run part = run.within(first, first + length);
      runs.add(Run::of(part.first - first, part.count, part.step));
    }
  };
  const int64_t cut_off = size - first - length, shift = dim == last ? cut_off : dim == last - 1 ? -cut_off : 0;
  return pattern_by_rows(shape, fill, pattern.device()).at(pattern.positions().shifted(shift));
}

Pattern transpose(const Pattern& pattern) {
  const OpScope scope("transpose");
  const PatternImpl& self = pattern.impl();
  const Shape shape = concatenated(leading(self.shape, 2), {self.width, self.height});
  const Positions positions = pattern.positions().shifted(-2 * pattern.positions().shift.value_or(0));
  // A transpose knows its source while that lives, so transposing again and again makes no chain of copies.
  using Source = std::weak_ptr<const PatternImpl>;
  if (auto source = self.plan<Source>(Device::cpu(), 0, [] { return Source(); }).lock())
    return Pattern(std::move(source)).at(positions);
  const auto build = [&] {
    Pattern turned =
        self.is_structured()
            ? make_pattern(shape, transposed_runs(self.runs(), self.matrices, self.height, self.width), self.device)
            : make_pattern(shape, transposed_csr(self, self.device).csr);
    turned.impl().plan<Source>(Device::cpu(), 0, [&] { return self.weak_from_this(); });
    return turned;
  };
  return self.plan(Device::cpu(), 0, build).at(positions);
}

Pattern unsqueeze(const Pattern& pattern, int dim) {
  const OpScope scope("unsqueeze");
  Shape shape = pattern.shape();
  const int rank = static_cast<int>(shape.size()), position = dim < 0 ? dim + rank + 1 : dim;
  require(position >= 0 && position <= rank - 2, "dim ", dim, " is not before the rows and columns of shape ", shape);
  shape.insert(position, 1);
  return with_same_entries(pattern, shape, pattern.device());
}

Pattern expand(const Pattern& pattern, const Shape& shape) {
  const OpScope scope("expand");
  checked_pattern_shape(shape);
  require(shape[-2] == pattern.impl().height && shape[-1] == pattern.impl().width, "the rows and columns of shape ",
          pattern.shape(), " cannot become those of ", shape);
  require_broadcasts_to(pattern.shape(), "the pattern", shape);
  if (shape == pattern.shape()) return pattern;
  const BroadcastRows rows(pattern, shape);
  return sized_pattern_by_rows(
             shape, [&](RunRows& runs, int64_t row) { runs.add(rows[row]); }, pattern.device())
      .at(pattern.positions());
}

Pattern to(const Pattern& pattern, Device device) {
  const OpScope scope("to");
  return device == pattern.device() ? pattern : with_same_entries(pattern, pattern.shape(), device);
}

bool equal(const Pattern& a, const Pattern& b) {
  if (&a.impl() == &b.impl()) return true;
  return a.shape() == b.shape() && a.nnz() == b.nnz() && (a & b).nnz() == a.nnz();
}

}  // namespace lacuna
