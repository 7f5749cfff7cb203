#include "lacuna/sparse/pattern/cpu/segments.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "lacuna/tensor/detail/allocator.h"

namespace lacuna::detail {
namespace {

/// In simple operations. Most steps wait for memory.
constexpr int64_t kStepCost = 8;

void run_items(int64_t count, const ItemStep& any) {
  cpu::parallel_for(count, kStepCost, [&](int64_t begin, int64_t end) {
    std::visit(
        [=](auto step) {
          for (int64_t i = begin; i < end; ++i) step(i);
        },
        any);
  });
}

void run_positions(const RawSegments& segments, const SegmentStep& any) {
  const int64_t* offsets = segments.offsets;
  cpu::parallel_for(segments.total, kStepCost, [&](int64_t begin, int64_t end) {
    const auto walk = [=](auto step) {
      int64_t segment = steps::first_at_least(offsets, 0, segments.count, begin + 1) - 1;
      for (int64_t position = begin; position < end; ++segment) {
        const int64_t first = offsets[segment], last = std::min(end, offsets[segment + 1]);
        for (; position < last; ++position) step(segment, position - first, position);
      }
    };
    std::visit(walk, any);
  });
}

void accumulate_lengths(int64_t* offsets, int64_t count, int64_t* summary) {
  int64_t total = offsets[0] = 0, shortest = INT32_MAX, longest = -1;
  for (int64_t i = 1; i <= count; ++i) {
    shortest = std::min(shortest, offsets[i]), longest = std::max(longest, offsets[i]);
    offsets[i] = total += offsets[i];
  }
  summary[0] = total, summary[1] = shortest, summary[2] = std::min<int64_t>(longest, INT32_MAX);
}

void sort_segments(const RawSegments& segments, int32_t* values, int64_t /*size*/) {
  cpu::for_segments(segments, cpu::threads_for(segments.total, kStepCost), [&](int64_t segment, int64_t /*part*/) {
    std::sort(values + segments.offsets[segment], values + segments.offsets[segment + 1]);
  });
}

/// A counting sort by row; then each row is sorted by itself.
CsrBuffers sort_and_merge(const RawArray& rows, const RawArray& columns, int64_t row_count, int64_t width) {
  const int64_t count = rows.numel(), *row_of = elements<int64_t>(rows), *column_of = elements<int64_t>(columns);
  const Buffer all_offsets = Buffer::zeros({row_count + 1}, DType::i64, Device::cpu());
  const Buffer all({count}, DType::i32, Device::cpu());
  auto* offsets = elements<int64_t>(all_offsets);
  auto* sorted = elements<int32_t>(all);
  for (int64_t i = 0; i < count; ++i) ++offsets[row_of[i]];
  std::partial_sum(offsets, offsets + row_count + 1, offsets);
  for (int64_t i = count - 1; i >= 0; --i) sorted[--offsets[row_of[i]]] = static_cast<int32_t>(column_of[i]);
  sort_segments({offsets, row_count, count, count}, sorted, width);

  int64_t kept = 0;
  for (int64_t row = 0, i = 0; row < row_count; offsets[++row] = kept) {
    for (int32_t previous = -1; i < offsets[row + 1]; previous = sorted[i++]) {
      if (sorted[i] != previous) sorted[kept++] = sorted[i];
    }
  }
  if (kept == count) return {all_offsets, all};
  const Buffer distinct({kept}, DType::i32, Device::cpu());
  std::copy_n(sorted, kept, elements<int32_t>(distinct));
  return {all_offsets, distinct};
}

/// A counting sort by column.
void transpose_entries(const RawArray& offsets, int32_t* rows, int64_t* entries, const Entries& csr) {
  const auto for_entries = [&](const auto& visit) {
    for (int64_t row = 0; row < csr.rows; ++row) {
      const int64_t first_column = csr.first_column(row), own_row = row % csr.height;
      for (int64_t entry = csr.offsets[row], end = csr.offsets[row + 1]; entry < end; ++entry)
        visit(own_row, first_column + csr.columns[entry], entry);
    }
  };
  const std::span starts(elements<int64_t>(offsets), offsets.numel());
  for_entries([&](int64_t /*row*/, int64_t column, int64_t /*entry*/) { ++starts[column + 1]; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());

  HostVector<int64_t> next(starts.begin(), starts.end());
  for_entries([&](int64_t row, int64_t column, int64_t entry) {
    rows[next[column]] = static_cast<int32_t>(row);
    entries[next[column]++] = entry;
  });
}

}  // namespace

constinit const SegmentKernels SegmentKernels::cpu{run_items,     run_positions,  accumulate_lengths,
                                                   sort_segments, sort_and_merge, transpose_entries};

}  // namespace lacuna::detail
