#include "lacuna/sparse/pattern/runs.h"

#include <algorithm>

#include <numeric>

namespace lacuna::detail {

namespace {

constexpr int64_t kNoColumn = INT32_MAX;

/// Reads a row from left to right, in stretches over which it is inside one run or one gap.
class Reader {
 public:
  explicit Reader(RunRow row) : rest_(row) {}

  /// Where the stretch that holds this column ends.
  int64_t stretch_end(int64_t column) {
    while (!rest_.empty() && rest_[0].last() < column) rest_ = rest_.subspan(1);
    if (rest_.empty()) return kNoColumn;
    return column < rest_[0].first ? rest_[0].first : rest_[0].last() + 1;
  }

  Run within(int64_t begin, int64_t end) const { return rest_.empty() ? Run::of(0, 0) : rest_[0].within(begin, end); }

 private:
  RunRow rest_;
};

bool covers(Run whole, Run part) {
  return part.count == 0 || (whole.count > 0 && whole.contains(part.first) && whole.contains(part.last()) &&
                             (part.count == 1 || part.step % whole.step == 0));
}

}  // namespace

RunRows::RunRows(int64_t expected_rows) {
  require_memory(Device::cpu(), expected_rows, sizeof(int64_t) + sizeof(Run));
  offsets_.reserve(expected_rows + 1);
  runs_.reserve(expected_rows);
}

void RunRows::repeat_row() {
  const int64_t begin = offsets_.end()[-2], end = offsets_.back();
  runs_.resize(2 * end - begin);
  std::copy(runs_.begin() + begin, runs_.begin() + end, runs_.begin() + end);
}

void RunRows::clear() {
  offsets_.resize(1);
  runs_.clear();
}

void RunRows::add(RunRow row) {
  for (const Run run : row) add(run);
}

void RunRows::add_with_strides(RunRow row) {
  while (!row.empty()) {
    const int64_t step = row.size() > 1 ? row[1].first - row[0].first : 1;
    int64_t count = 0;
    while (count < std::ssize(row) && row[count].count == 1 && row[count].first == row[0].first + count * step) ++count;
    add(count < kLeastStrided ? row[0] : Run::of(row[0].first, count, step));
    row = row.subspan(count < kLeastStrided ? 1 : count);
  }
}

void RunRows::add_intersection(RunRow a, RunRow b) {
  while (!a.empty() && !b.empty()) {
    const Run part = a[0].within(b[0].first, b[0].last() + 1);
    if (b[0].step == 1) add(part);
    // Common columns recur every lcm(steps), so the first is among the first b.step of these, if there is one.
    for (int64_t i = 0; b[0].step > 1 && i < std::min(part.count, b[0].step); ++i) {
      if (!b[0].contains(part.at(i))) continue;
      const int64_t step = std::max<int64_t>(1, std::lcm<int64_t, int64_t>(part.step, b[0].step));
      add(Run::of(part.at(i), (part.last() - part.at(i)) / step + 1, step));
      break;
    }
    RunRow& ending = a[0].last() < b[0].last() ? a : b;
    ending = ending.subspan(1);
  }
}

void RunRows::add_both(Run a, Run b) {
  if (covers(a, b)) return add(a);
  if (covers(b, a)) return add(b);
  for (int64_t i = 0, j = 0; i < a.count || j < b.count;) {
    const int64_t from_a = i < a.count ? a.at(i) : kNoColumn, from_b = j < b.count ? b.at(j) : kNoColumn;
    add(Run::of(std::min(from_a, from_b), 1));
    if (from_a <= from_b) ++i;
    if (from_b <= from_a) ++j;
  }
}

void RunRows::add_union(RunRow a, RunRow b) {
  Reader first(a), second(b);
  for (int64_t begin = 0; begin < kNoColumn;) {
    const int64_t end = std::min(first.stretch_end(begin), second.stretch_end(begin));
    add_both(first.within(begin, end), second.within(begin, end));
    begin = end;
  }
}

void RunRows::add_complement(RunRow row, int64_t columns) {
  int64_t next = 0;
  for (const Run run : row) {
    add(Run::of(next, run.first - next));
    if (run.step == 2) add(Run::of(run.first + 1, run.count - 1, 2));
    for (int64_t i = 0; run.step > 2 && i + 1 < run.count; ++i) add(Run::of(run.at(i) + 1, run.step - 1));
    next = run.last() + 1;
  }
  add(Run::of(next, columns - next));
}

int64_t entry_count(RunRow row) {
  return std::accumulate(row.begin(), row.end(), int64_t{0}, [](int64_t total, Run run) { return total + run.count; });
}

}  // namespace lacuna::detail
