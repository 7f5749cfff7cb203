#pragma once

#include <functional>

#include "lacuna/sparse/pattern/csr.h"
#include "lacuna/sparse/pattern/segment_kernels.h"
#include "lacuna/tensor/detail/raw.h"

// Builds patterns on the device where their arrays are. Only sizes come back to the host.

namespace lacuna::detail {

void for_items(Device device, int64_t count, const ItemStep& step);

/// Positions that are cut into segments, as entries are into rows.
struct Segments {
  /// `measure` writes the length of each to an i64 list. This waits for a GPU.
  Segments(Device device, int64_t count, const std::function<void(const Tensor& lengths)>& measure);

  RawSegments raw() const { return {elements<int64_t>(offsets), offsets.numel() - 1, total, lengths.longest}; }
  /// Uninitialised, with an element for each position.
  Tensor array(DType dtype) const { return empty({total}, {dtype, offsets.device()}); }
  void for_positions(const SegmentStep& step) const;
  /// The values are i32, from 0 to `size` - 1.
  void sort_each(const Tensor& values, int64_t size) const;
  /// Joins neighbouring segments into the groups that these offsets mark.
  Segments grouped(const Tensor& groups) const;
  /// One matrix, with a row for each segment.
  Pattern pattern(const Tensor& columns, int64_t width) const;

  Tensor offsets;
  int64_t total = 0;
  RowLengths lengths;
};

/// A segment for each of `count` listed rows, with at most so many of its entries. A missing row's length is -1.
Segments row_segments(Device device, const steps::ListedRows& rows, int64_t count, int64_t most = INT64_MAX);

/// Whether a check on a GPU, which is told where its flag is, finds a fault.
bool finds_fault(Device device, int64_t count, const std::function<ItemStep(bool* fault)>& check);

/// An index as contiguous i64 on a device, with each element checked to be from 0 to `size` - 1.
Tensor checked_indices(const Tensor& index, const char* name, int64_t size, Device device);

/// The numbers of the entries at places that are in range, or -1 where there is none.
Tensor entries_at(const PatternImpl& pattern, const Tensor& rows, const Tensor& columns);

}  // namespace lacuna::detail
