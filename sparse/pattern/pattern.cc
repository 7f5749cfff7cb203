#include "lacuna/sparse/pattern.h"

#include <algorithm>
#include <numeric>
#include <ostream>

#include "lacuna/sparse/pattern/segments.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

void require_lists(const Tensor& a, const char* a_name, const Tensor& b, const char* b_name) {
  require_same_device(a, a_name, b, b_name);
  require(a.dim() == 1 && b.dim() == 1, a_name, " and ", b_name, " must have one dimension each, but their shapes are ",
          a.shape(), " and ", b.shape());
}

void require_pairs(const Tensor& rows, const Tensor& columns) {
  require_same_device(rows, "rows", columns, "columns");
  require(rows.shape() == columns.shape(), "rows has shape ", rows.shape(), " but columns has ", columns.shape());
}

/// Replaces each column with the number of its entry, or -1.
void find_in_runs(const PatternImpl& pattern, const HostVector<int64_t>& rows, HostVector<int64_t>& columns) {
  const RunRows& runs = pattern.runs();
  const HostVector<int64_t>& first_entries = pattern.plan(Device::cpu(), 0, [&] {
    HostVector<int64_t> entries(runs.runs().size());
    std::transform_exclusive_scan(runs.runs().begin(), runs.runs().end(), entries.begin(), int64_t{0}, std::plus(),
                                  [](Run run) { return int64_t{run.count}; });
    return entries;
  });
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const RunRow row = runs[rows[i]];
    const auto run = std::ranges::lower_bound(row, columns[i], {}, &Run::last);
    columns[i] = run != row.end() && run->contains(columns[i])
                     ? first_entries[&*run - runs.runs().data()] + (columns[i] - run->first) / run->step
                     : -1;
  }
}

/// The columns have been checked to be in range.
void require_csr(const Entries& csr) {
  const int64_t* offsets = csr.offsets;
  for (int64_t row = 0; row < csr.rows; ++row) {
    require(offsets[row] <= offsets[row + 1], "row_offsets falls from ", offsets[row], " to ", offsets[row + 1],
            " at row ", row);
    for (int64_t entry = offsets[row] + 1; entry < offsets[row + 1]; ++entry) {
      require(csr.columns[entry - 1] < csr.columns[entry], "row ", row, " lists column ", csr.columns[entry],
              " after column ", csr.columns[entry - 1], "; columns must be sorted and unique, which from_coo sees to");
    }
  }
  require(offsets[0] == 0 && offsets[csr.rows] == csr.nnz, "row_offsets must run from 0 to the ", csr.nnz,
          " entries, not from ", offsets[0], " to ", offsets[csr.rows]);
}

}  // namespace

Pattern Pattern::from_csr(const Tensor& row_offsets, const Tensor& columns, const Shape& shape) {
  const OpScope scope("Pattern::from_csr");
  const int64_t row_count = checked_pattern_shape(shape);
  require_lists(row_offsets, "row_offsets", columns, "columns");
  require(row_offsets.numel() - 1 == row_count, "shape ", shape, " needs one more offset than its ", row_count,
          " rows, but there are ", row_offsets.numel());
  const Device device = columns.device();
  const int64_t nnz = columns.numel();
  const Pattern pattern =
      make_pattern(shape, {cloned(checked_indices(row_offsets, "row_offsets", nnz + 1, device)),
                           cloned(checked_indices(columns, "columns", shape[-1], device), {DType::i32, device})});
  // A GPU only finds whether there is a fault, and the host then names it.
  const auto check = [&](bool* fault) { return steps::CheckCsr{entries_of(pattern.impl(), device), fault}; };
  if (device.is_cpu() || finds_fault(device, std::max(row_count + 1, nnz), check))
    require_csr(entries_of(pattern.impl(), Device::cpu()));
  return pattern;
}

Pattern Pattern::from_coo(const Tensor& rows, const Tensor& columns, const Shape& shape) {
  const OpScope scope("Pattern::from_coo");
  const int64_t row_count = checked_pattern_shape(shape);
  require_lists(rows, "rows", columns, "columns");
  require_pairs(rows, columns);
  const Device device = rows.device();
  require(device.is_cpu() || row_count <= UINT32_MAX, "a GPU sorts up to ", UINT32_MAX, " rows, not ", row_count);
  const Tensor row_of = checked_indices(rows, "rows", row_count, device),
               column_of = checked_indices(columns, "columns", shape[-1], device);
  if (rows.numel() == 0)
    return make_pattern(shape, {zeros({row_count + 1}, row_of.options()), empty({0}, {DType::i32, device})});
  const CsrBuffers merged = kernels<SegmentKernels>(device).merge_pairs(row_of, column_of, row_count, shape[-1]);
  return make_pattern(shape, {merged.offsets.tensor(), merged.columns.tensor()});
}

Pattern Pattern::from_dense(const Tensor& mask) {
  const OpScope scope("Pattern::from_dense");
  require_defined(mask, "the mask");
  const Tensor host = packed(packed(mask, DType::boolean), {DType::boolean, Device::cpu()});
  const bool* present = elements<bool>(host);
  const auto fill = [&](RunRows& runs, int64_t row) {
    for (int64_t column = 0, width = host.size(-1); column < width; ++column) {
      if (present[row * width + column]) runs.add(Run::of(column, 1));
    }
  };
  return pattern_by_rows(mask.shape(), fill, mask.device());
}

Shape Pattern::shape() const { return impl_->shape; }
int64_t Pattern::nnz() const { return impl_->nnz; }
Device Pattern::device() const { return impl_->device; }

Tensor Pattern::rows() const {
  const OpScope scope("Pattern::rows");
  return cloned(entry_rows(*impl_, device()));
}

Tensor Pattern::columns() const {
  const OpScope scope("Pattern::columns");
  return cloned(impl_->csr(device()).columns, {DType::i64, device()});
}

Tensor Pattern::row_offsets() const {
  const OpScope scope("Pattern::row_offsets");
  return cloned(impl_->is_structured() ? entry_offsets(impl_->runs()) : impl_->csr(device()).offsets,
                {DType::i64, device()});
}

Tensor Pattern::find(const Tensor& rows, const Tensor& columns) const {
  const OpScope scope("Pattern::find");
  require_pairs(rows, columns);
  if (!impl_->is_structured()) {
    const Tensor row_of = checked_indices(rows, "rows", impl_->row_count(), rows.device());
    return entries_at(*impl_, row_of, checked_indices(columns, "columns", impl_->width, rows.device()));
  }
  const HostVector<int64_t> row_of = host_indices(rows, "rows", impl_->row_count());
  HostVector<int64_t> wanted = host_indices(columns, "columns", impl_->width);
  find_in_runs(*impl_, row_of, wanted);
  return owning(reshaped(upload(wanted, DType::i64, rows.device()), rows.shape()));
}

Tensor to_dense(const Pattern& pattern) {
  const OpScope scope("to_dense");
  const Tensor mask = zeros(pattern.shape(), DType::boolean);
  bool* present = elements<bool>(mask);
  const RunRows& runs = pattern.impl().runs();
  for (int64_t row = 0; row < runs.size(); ++row) {
    for (const Run run : runs[row]) {
      for (int64_t i = 0; i < run.count; ++i) present[row * pattern.impl().width + run.at(i)] = true;
    }
  }
  return packed(mask, {DType::boolean, pattern.device()});
}

std::ostream& operator<<(std::ostream& stream, const Pattern& pattern) {
  return stream << "Pattern " << pattern.shape() << " with " << pattern.nnz()
                << (pattern.nnz() == 1 ? " entry" : " entries");
}

}  // namespace lacuna
