#pragma once

#include <cstdint>
#include <cstring>
#include <span>

#include "lacuna/sparse/pattern/run.h"
#include "lacuna/tensor/detail/allocator.h"

// Structured patterns are kept as runs of evenly spaced columns, so a window or a dilation costs one run a row.

namespace lacuna::detail {

/// Fewer lone columns than this may be evenly spaced by chance, and are not worth a run.
inline constexpr int64_t kLeastStrided = 8;

/// Each run ends before the next begins.
using RunRow = std::span<const Run>;

class RunRows {
 public:
  /// Refuses at once a number of rows that cannot fit in memory.
  explicit RunRows(int64_t expected_rows);

  /// Appends to the row being built, joining runs that touch.
  void add(Run run) {
    if (run.count == 0) return;
    if (std::ssize(runs_) > offsets_.back()) {
      Run& previous = runs_.back();
      const int64_t gap = run.first - previous.last();
      // Two lone columns join only if they touch: pairing any two would cut up the stretches that fill tiles.
      const int32_t step = previous.count > 1 ? previous.step : run.step;
      if (gap == step && (run.count == 1 || run.step == step)) {
        previous.count += run.count, previous.step = step;
        return;
      }
    }
    Run& added = runs_.emplace_back();  // Copying the whole would wait for the caller's separate stores.
    added.first = run.first, added.count = run.count, added.step = run.step;
  }
  void add(RunRow row);
  /// Also joins each long series of evenly spaced lone columns.
  void add_with_strides(RunRow row);
  void add_intersection(RunRow a, RunRow b);
  void add_union(RunRow a, RunRow b);
  void add_complement(RunRow row, int64_t columns);
  void end_row() { offsets_.push_back(std::ssize(runs_)); }
  /// Begins a row with the runs of the one before.
  void repeat_row();
  void clear();
  void reserve(int64_t runs) { runs_.reserve(runs); }

  int64_t size() const { return std::ssize(offsets_) - 1; }
  RunRow operator[](int64_t row) const { return {runs_.data() + offsets_[row], runs_.data() + offsets_[row + 1]}; }
  const HostVector<int64_t>& offsets() const { return offsets_; }
  const HostVector<Run>& runs() const { return runs_; }

 private:
  void add_both(Run a, Run b);

  HostVector<int64_t> offsets_{0};
  HostVector<Run> runs_;
};

int64_t entry_count(RunRow row);

inline bool same_runs(RunRow a, RunRow b) {
  return a.size() == b.size() && (a.empty() || (a[0] == b[0] && std::memcmp(a.data(), b.data(), a.size_bytes()) == 0));
}

/// Transposes each [height, width] matrix in a stack, in time that follows how much each row differs from the last.
RunRows transposed_runs(const RunRows& rows, int64_t matrices, int64_t height, int64_t width);

}  // namespace lacuna::detail
