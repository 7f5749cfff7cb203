#include <algorithm>
#include <map>

#include "lacuna/sparse/pattern/runs.h"

namespace lacuna::detail {
namespace {

struct ColumnRun {
  int64_t column;
  Run rows;
};

/// Sweeps down the rows of one matrix, `stride` at a time, and looks only at runs with one step. A column's run opens
/// where the column appears, and closes where it has gone. Windows and dilations change little from row to row.
class Sweep {
 public:
  Sweep(int64_t width, int64_t step, int64_t stride, int64_t many, HostVector<ColumnRun>& found,
        HostVector<int32_t>& opened_at)
      : step_(step),
        stride_(stride),
        class_size_(width / step + 2),
        first_series_(stride == 1 ? std::max<int64_t>(many, std::ssize(found)) : INT64_MAX),
        found_(found),
        opened_at_(opened_at) {}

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

  void part_short_series() {
    for (int64_t at = first_series_, end = std::ssize(found_); at < end; ++at) {
      const auto [column, series] = found_[at];
      if (series.step == 1 || series.count >= kLeastStrided) continue;
      found_[at].rows = Run::of(series.first, 1);
      for (int64_t i = 1; i < series.count; ++i) found_.push_back({column, Run::of(series.at(i), 1)});
    }
  }

 private:
  void toggle(int64_t column, int64_t row) {
    int32_t& opened = opened_at_[column];
    if (opened >= 0) {
      const Run rows = Run::of(opened, (row - opened) / stride_, stride_);
      if (std::ssize(found_) >= first_series_)
        add_to_series(column, rows);
      else
        found_.push_back({column, rows});
    }
    opened = opened >= 0 ? -1 : static_cast<int32_t>(row);
  }

  /// Evenly spaced full rows would otherwise take a run each in every column. Looking for them takes time, so it
  /// begins only once many runs are found.
  void add_to_series(int64_t column, Run rows) {
    latest_.resize(opened_at_.size(), -1);
    if (latest_[column] >= 0 && rows.count == 1) {
      Run& series = found_[latest_[column]].rows;
      const int64_t gap = rows.first - series.last();
      if (series.count == 1 || series.step == gap) {
        series = Run::of(series.first, series.count + 1, gap);
        return;
      }
    }
    latest_[column] = rows.count == 1 ? std::ssize(found_) : -1;
    found_.push_back({column, rows});
  }

  int64_t step_, stride_, class_size_, first_series_;
  HostVector<ColumnRun>& found_;
  HostVector<int32_t>& opened_at_;
  HostVector<int64_t> latest_;  // Where each column's last series is in found_.
  HostVector<int64_t> bounds_, previous_, changes_;
};

/// For each step, how far apart the rows lie that are most alike. A dilation's columns move along with the row, and
/// come back after one step; those of global tokens stay where they are.
std::map<int64_t, int64_t> sweep_strides(const RunRows& rows, int64_t top, int64_t height) {
  struct Tally {
    int64_t row = -1, remainder = -1, breaks = 0;
  };
  std::map<int64_t, Tally> tallies;
  for (int64_t row = top; row < top + height; ++row) {
    for (const Run run : rows[row]) {
      if (run.step == 1) continue;
      Tally& tally = tallies[run.step];
      if (tally.row == row) continue;
      const int64_t remainder = run.first % run.step;
      const bool stays = tally.row == row - 1 && tally.remainder == remainder;
      tally = {row, remainder, tally.breaks + (stays ? 0 : 1)};
    }
  }
  std::map<int64_t, int64_t> strides{{1, 1}};
  // Row by row, a column's run opens again at each break. A step at a time, it opens in each of that many sweeps.
  for (const auto& [step, tally] : tallies) strides[step] = tally.breaks <= step ? 1 : step;
  return strides;
}

HostVector<ColumnRun> column_runs(const RunRows& rows, int64_t top, int64_t height, int64_t width) {
  const int64_t many = 2 * (rows.offsets()[top + height] - rows.offsets()[top] + width);
  HostVector<ColumnRun> found;
  HostVector<int32_t> opened_at(width, -1);
  for (const auto& [step, stride] : sweep_strides(rows, top, height)) {
    Sweep sweep(width, step, stride, many, found, opened_at);
    for (int64_t start = 0; start < std::min(stride, height); ++start) {
      int64_t row = start;
      for (; row < height; row += stride) sweep.visit(row, rows[top + row]);
      sweep.visit(row, {});
    }
    sweep.part_short_series();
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
