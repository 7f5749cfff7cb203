#include <algorithm>
#include <set>

#include "lacuna/sparse/pattern/runs.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

struct ColumnRun {
  int64_t column;
  Run rows;
  bool is_series = false;  ///< Of lone rows, which the sweep found one by one.
};

/// Sweeps down the rows of one matrix, `step` at a time, and looks only at runs with that step. A column's run opens
/// where the column appears, and closes where it has gone. Windows and dilations change little from row to row.
class Sweep {
 public:
  Sweep(int64_t width, int64_t step, HostVector<ColumnRun>& found, HostVector<std::int32_t>& opened_at)
      : step_(step),
        class_size_(width / step + 2),
        found_(found),
        opened_at_(opened_at),
        latest_(step == 1 ? width : 0, -1) {}

  void visit(int64_t row, RunRow runs) {
    // Columns are renumbered by their remainder and then their quotient, which makes each run an interval.
    std::swap(bounds_, previous_);
    bounds_.clear();
    for (const Run run : runs) {
      if (run.step != step_) continue;
      const int64_t begin = run.first % step_ * class_size_ + run.first / step_;
      bounds_.insert(bounds_.end(), {begin, begin + run.count});
    }
    std::ranges::sort(bounds_);
    changes_.clear();
    std::ranges::merge(previous_, bounds_, std::back_inserter(changes_));
    for (std::size_t i = 0; i < changes_.size(); i += 2) {
      for (int64_t at = changes_[i]; at < changes_[i + 1]; ++at)
        toggle(at % class_size_ * step_ + at / class_size_, row);
    }
  }

 private:
  void toggle(int64_t column, int64_t row) {
    std::int32_t& opened = opened_at_[column];
    if (opened >= 0) close(column, Run::of(opened, (row - opened) / step_, step_));
    opened = opened >= 0 ? -1 : static_cast<std::int32_t>(row);
  }

  /// Evenly spaced full rows would otherwise take a run each in every column.
  void close(int64_t column, Run rows) {
    if (step_ > 1) return found_.push_back({column, rows});
    if (latest_[column] >= 0 && rows.count == 1) {
      Run& series = found_[latest_[column]].rows;
      const int64_t gap = rows.first - series.last();
      if (series.count == 1 || series.step == gap) {
        series = Run::of(series.first, series.count + 1, gap);
        return;
      }
    }
    latest_[column] = rows.count == 1 ? std::ssize(found_) : -1;
    found_.push_back({column, rows, rows.count == 1});
  }

  int64_t step_, class_size_;
  HostVector<ColumnRun>& found_;
  HostVector<std::int32_t>& opened_at_;
  HostVector<int64_t> latest_;  // Where each column's last series is in found_.
  HostVector<int64_t> bounds_, previous_, changes_;
};

HostVector<ColumnRun> column_runs(const RunRows& rows, int64_t top, int64_t height, int64_t width) {
  std::set<int64_t> steps;
  for (int64_t at = rows.offsets()[top]; at < rows.offsets()[top + height]; ++at) steps.insert(rows.runs()[at].step);
  HostVector<ColumnRun> found;
  HostVector<std::int32_t> opened_at(width, -1);
  for (const int64_t step : steps) {
    Sweep sweep(width, step, found, opened_at);
    for (int64_t start = 0; start < std::min(step, height); ++start) {
      int64_t row = start;
      for (; row < height; row += step) sweep.visit(row, rows[top + row]);
      sweep.visit(row, {});
    }
  }
  for (std::size_t at = 0, end = found.size(); at < end; ++at) {
    const auto [column, series, is_series] = found[at];
    if (!is_series || series.count >= kLeastStrided) continue;
    found[at].rows = Run::of(series.first, 1);
    for (int64_t i = 1; i < series.count; ++i) found.push_back({column, Run::of(series.at(i), 1)});
  }
  std::ranges::sort(found, {}, [](const ColumnRun& run) { return std::pair(run.column, run.rows.first); });
  return found;
}

}  // namespace

RunRows transposed_runs(const RunRows& rows, int64_t matrices, int64_t height, int64_t width) {
  RunRows result(matrices * width), column(1), joined(1);
  for (int64_t matrix = 0; matrix < matrices; ++matrix) {
    const HostVector<ColumnRun> found = column_runs(rows, matrix * height, height, width);
    auto next = found.begin();
    for (int64_t j = 0; j < width; ++j) {
      column.clear();
      for (; next != found.end() && next->column == j; ++next) {
        if (column.runs().empty() || column.runs().back().last() < next->rows.first) {
          column.add(next->rows);
          continue;
        }
        // Runs from different sweeps can interleave.
        joined.clear();
        joined.add_union(column.runs(), {&next->rows, 1});
        std::swap(column, joined);
      }
      result.add(column.runs());
      result.end_row();
    }
  }
  return result;
}

}  // namespace lacuna::detail
