#pragma once

#include <cstdint>
#include <span>

#include <algorithm>
#include <cstring>
#include "lacuna/tensor/detail/allocator.h"
#include "lacuna/tensor/detail/portable.h"

// Structured patterns are kept as runs of evenly spaced columns, so a window or a dilation costs one run a row.

namespace lacuna::detail {

struct Run {
  std::int32_t first;
  std::int32_t count;  ///< At least 1.
  std::int32_t step;   ///< 1 if the count is.

  /// A count below 1 makes an empty run, which no row stores.
  static Run of(std::int64_t first, std::int64_t count, std::int64_t step = 1) {
    if (count <= 0) return {0, 0, 1};
    return {static_cast<std::int32_t>(first), static_cast<std::int32_t>(count),
            static_cast<std::int32_t>(count == 1 ? 1 : step)};
  }

  LACUNA_HOST_DEVICE std::int64_t at(std::int64_t index) const { return first + index * step; }
  LACUNA_HOST_DEVICE std::int64_t last() const { return at(count - 1); }
  /// The part from column `begin` up to, but not including, `end`.
  Run within(std::int64_t begin, std::int64_t end) const {
    const auto before = [&](std::int64_t column) {
      const std::int64_t distance = std::max<std::int64_t>(column - first, 0);
      return std::min<std::int64_t>(count, step > 1 ? ceil_div(distance, step) : distance);
    };
    const std::int64_t skipped = before(begin);
    return of(at(skipped), before(end) - skipped, step);
  }
  bool contains(std::int64_t column) const {
    return column >= first && column <= last() && (column - first) % step == 0;
  }
  bool operator==(const Run&) const = default;
};

/// Each run ends before the next begins.
using RunRow = std::span<const Run>;

class RunRows {
 public:
  /// Refuses at once a number of rows that cannot fit in memory.
  explicit RunRows(std::int64_t expected_rows);

  /// Appends to the row being built, joining runs that touch.
  void add(Run run) {
    if (run.count == 0) return;
    if (std::ssize(runs_) > offsets_.back()) {
      Run& previous = runs_.back();
      const std::int64_t gap = run.first - previous.last();
      // Two lone columns join only if they touch: pairing any two would cut up the stretches that fill tiles.
      const std::int32_t step = previous.count > 1 ? previous.step : run.step;
      if (gap == step && (run.count == 1 || run.step == step)) {
        previous.count += run.count, previous.step = step;
        return;
      }
    }
    Run& added = runs_.emplace_back();  // Copying the whole would wait for the caller's separate stores.
    added.first = run.first, added.count = run.count, added.step = run.step;
  }
  void add(RunRow row);
  void add_intersection(RunRow a, RunRow b);
  void add_union(RunRow a, RunRow b);
  void add_complement(RunRow row, std::int64_t columns);
  void end_row() { offsets_.push_back(std::ssize(runs_)); }
  /// Begins a row with the runs of the one before.
  void repeat_row();
  void clear();
  void reserve(std::int64_t runs) { runs_.reserve(runs); }

  std::int64_t size() const { return std::ssize(offsets_) - 1; }
  RunRow operator[](std::int64_t row) const { return {runs_.data() + offsets_[row], runs_.data() + offsets_[row + 1]}; }
  const HostVector<std::int64_t>& offsets() const { return offsets_; }
  const HostVector<Run>& runs() const { return runs_; }

 private:
  void add_both(Run a, Run b);

  HostVector<std::int64_t> offsets_{0};
  HostVector<Run> runs_;
};

std::int64_t entry_count(RunRow row);

inline bool same_runs(RunRow a, RunRow b) {
  return a.size() == b.size() && (a.empty() || (a[0] == b[0] && std::memcmp(a.data(), b.data(), a.size_bytes()) == 0));
}

/// Transposes each [height, width] matrix in a stack, in time that follows how much each row differs from the last.
RunRows transposed_runs(const RunRows& rows, std::int64_t matrices, std::int64_t height, std::int64_t width);

}  // namespace lacuna::detail
