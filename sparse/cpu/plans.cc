#include <algorithm>
#include <numeric>

#include "lacuna/sparse/detail/row_plan.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

/// A counting sort by column.
void transpose_entries(const TransposedCsr& out, const Csr& csr, int64_t height, int64_t width) {
  const auto* offsets = csr.offsets.data<int64_t>();
  const auto* columns = csr.columns.data<std::int32_t>();
  const auto for_entries = [&, rows = csr.offsets.numel() - 1](const auto& visit) {
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t first_column = row / height * width, own_row = row % height;
      for (int64_t entry = offsets[row]; entry < offsets[row + 1]; ++entry)
        visit(own_row, first_column + columns[entry], entry);
    }
  };
  auto* starts = out.csr.offsets.data<int64_t>();
  const int64_t count = out.csr.offsets.numel();
  for_entries([&](int64_t /*row*/, int64_t column, int64_t /*entry*/) { ++starts[column + 1]; });
  std::partial_sum(starts, starts + count, starts);

  HostVector<int64_t> next(starts, starts + count);
  auto* rows = out.csr.columns.data<std::int32_t>();
  auto* entries = out.entries.data<int64_t>();
  for_entries([&](int64_t row, int64_t column, int64_t entry) {
    rows[next[column]] = static_cast<std::int32_t>(row);
    entries[next[column]++] = entry;
  });
}

void find_entry_rows(const Tensor& out, const Csr& csr) {
  const auto* offsets = csr.offsets.data<int64_t>();
  auto* rows = out.data<int64_t>();
  for (int64_t row = 0, count = csr.offsets.numel() - 1; row < count; ++row)
    std::fill(rows + offsets[row], rows + offsets[row + 1], row);
}

void order_longest_first(const Tensor& out, const Csr& csr, int64_t /*longest*/) {
  const auto* offsets = csr.offsets.data<int64_t>();
  const std::span order(out.data<int64_t>(), out.numel());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t row) { return offsets[row] - offsets[row + 1]; });
}

}  // namespace

constinit const PlanKernels PlanKernels::cpu{transpose_entries, find_entry_rows, order_longest_first};

}  // namespace lacuna::detail
