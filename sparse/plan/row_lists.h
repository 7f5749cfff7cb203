#pragma once

#include <cstdint>

#include "lacuna/sparse/pattern/run.h"

// What the row kernels walk: the entries of each row, as runs or as a list of columns.

namespace lacuna::detail {

/// A stretch of a long row, which a GPU works on apart from the rest.
struct Piece {
  int64_t row;
  int64_t skipped;  ///< The row's entries before it.
};

struct RowLists {
  const int64_t* offsets = nullptr;
  const int32_t* columns = nullptr;  ///< Null if there are runs.
  const int64_t* run_offsets = nullptr;
  const Run* runs = nullptr;
  /// For transposed columns, each entry's number in the pattern itself.
  const int64_t* entries = nullptr;
  int64_t entry_count = 0;

  /// Rows longer than this are cut into pieces of this length, which are listed in order.
  int64_t piece_length = INT64_MAX;
  int64_t piece_count = 0;
  const Piece* pieces = nullptr;

  LACUNA_HOST_DEVICE int64_t length(int64_t row) const { return offsets[row + 1] - offsets[row]; }
  LACUNA_HOST_DEVICE int64_t entry_number(int64_t position) const {
    return entries == nullptr ? position : entries[position];
  }
};

/// Reads the columns of one row from left to right.
class RowCursor {
 public:
  LACUNA_HOST_DEVICE RowCursor(const RowLists& lists, int64_t row) {
    if (lists.columns != nullptr)
      listed_ = lists.columns + lists.offsets[row];
    else
      run_ = lists.runs + lists.run_offsets[row];
  }

  /// The column of the row's entry with this index, which must exist and must not be less than the last one asked for.
  LACUNA_HOST_DEVICE int32_t column(int32_t index) {
    if (listed_ != nullptr) return listed_[index];
    while (index - before_run_ >= run_->count) before_run_ += run_++->count;
    return run_->first + run_->step * (index - before_run_);
  }

 private:
  const int32_t* listed_ = nullptr;
  const Run* run_ = nullptr;
  int32_t before_run_ = 0;
};

}  // namespace lacuna::detail
