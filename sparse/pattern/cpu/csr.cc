#include <algorithm>
#include <numeric>
#include <span>

#include "lacuna/sparse/pattern/csr_kernels.h"
#include "lacuna/tensor/detail/allocator.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

/// A counting sort by column.
void transpose_entries(const TransposedEntries& out, const Entries& csr) {
  const auto for_entries = [&](const auto& visit) {
    for (int64_t row = 0; row < csr.rows; ++row) {
      const int64_t first_column = csr.first_column(row), own_row = row % csr.height;
      for (int64_t entry = csr.offsets[row], end = csr.offsets[row + 1]; entry < end; ++entry)
        visit(own_row, first_column + csr.columns[entry], entry);
    }
  };
  for_entries([&](int64_t /*row*/, int64_t column, int64_t /*entry*/) { ++out.offsets[column + 1]; });
  std::partial_sum(out.offsets, out.offsets + out.offset_count, out.offsets);

  HostVector<int64_t> next(out.offsets, out.offsets + out.offset_count);
  for_entries([&](int64_t row, int64_t column, int64_t entry) {
    out.rows[next[column]] = static_cast<std::int32_t>(row);
    out.entries[next[column]++] = entry;
  });
}

void find_entry_rows(int64_t* out, const Entries& csr) {
  for (int64_t row = 0; row < csr.rows; ++row) std::fill(out + csr.offsets[row], out + csr.offsets[row + 1], row);
}

void order_longest_first(int64_t* out, const Entries& csr, int64_t /*longest*/) {
  const std::span order(out, csr.rows);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t row) { return csr.offsets[row] - csr.offsets[row + 1]; });
}

}  // namespace

constinit const CsrKernels CsrKernels::cpu{transpose_entries, find_entry_rows, order_longest_first};

}  // namespace lacuna::detail
