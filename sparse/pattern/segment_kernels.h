#pragma once

#include <cstdint>
#include <variant>

#include "lacuna/sparse/pattern/steps.h"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

/// Positions that are cut into segments, as entries are into rows.
struct RawSegments {
  const int64_t* offsets;
  int64_t count, total, longest;
};

using ItemStep = std::variant<steps::RowLength, steps::GroupLength, steps::Bound, steps::Find, steps::CheckIndex,
                              steps::CheckCsr, steps::ListedColumns, steps::UsedColumns, steps::CountUsed,
                              steps::NumberUsed, steps::ListUsed, steps::CountPieces>;
using SegmentStep = std::variant<steps::EntryRow, steps::DrawSkips, steps::CopyRows, steps::MatchColumns,
                                 steps::FindMatches, steps::ListPieces>;

/// The arrays of a Csr.
struct CsrBuffers {
  Buffer offsets, columns;
};

/// There is at least one item, position or pair.
struct SegmentKernels {
  void (*for_items)(int64_t count, const ItemStep& step);
  /// Shares out the positions evenly, however long the segments are.
  void (*for_positions)(const RawSegments& segments, const SegmentStep& step);
  /// Turns the lengths in offsets[1] to offsets[count] into offsets. The summary is their sum, and the least and the
  /// greatest of them, up to INT32_MAX.
  void (*accumulate)(int64_t* offsets, int64_t count, int64_t* summary);
  /// The values are from 0 to `size` - 1.
  void (*sort_each)(const RawSegments& segments, int32_t* values, int64_t size);
  /// Sorts pairs of i64 that are in range, and merges repeats.
  CsrBuffers (*merge_pairs)(const RawArray& rows, const RawArray& columns, int64_t row_count, int64_t width);
  /// Writes the arrays of a TransposedCsr. The offsets are zero at first.
  void (*transpose)(const RawArray& offsets, int32_t* rows, int64_t* entries, const Entries& csr);
  /// Lists the rows, longest first. Only a GPU needs that.
  void (*order_rows)(int64_t* out, const Entries& csr, int64_t longest) = nullptr;

  static const SegmentKernels cpu, cuda;
};

}  // namespace lacuna::detail
