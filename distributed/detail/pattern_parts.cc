#include "lacuna/distributed/detail/pattern_parts.h"

#include <algorithm>

#include "lacuna/sparse/pattern/pattern_impl.h"

namespace lacuna::detail {

using std::int64_t;

Shares shares_by_entries(const Pattern& pattern, int ranks) {
  const PatternImpl& whole = pattern.impl();
  if (whole.nnz == 0) return even_shares(whole.height, ranks);
  const RunRows& rows = whole.runs();
  Shares shares(ranks);
  int64_t before = 0;
  for (int64_t row = 0; row < whole.height; ++row) {
    int64_t entries = 0;
    for (int64_t matrix = 0; matrix < whole.matrices; ++matrix)
      entries += entry_count(rows[matrix * whole.height + row]);
    // A row goes to the rank whose part of all the entries has its middle one.
    const double middle =
        (static_cast<double>(before) + static_cast<double>(entries) / 2) / static_cast<double>(whole.nnz);
    ++shares[std::min(ranks - 1, static_cast<int>(middle * ranks))];
    before += entries;
  }
  return shares;
}

Columns columns_in_use(const Pattern& pattern, distributed::Range held) {
  HostVector<char> is_used(pattern.impl().width);
  std::fill(is_used.begin() + held.begin, is_used.begin() + held.end, 1);

  // Among runs of one step and phase, each goes on from where the earlier ones stopped.
  HostVector<Run> runs = pattern.impl().runs().runs();
  const auto lattice = [](const Run& run) { return std::pair(run.step, run.first % run.step); };
  std::ranges::sort(runs, {}, [&](const Run& run) { return std::pair(lattice(run), run.first); });
  int64_t column = 0;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    if (i == 0 || lattice(runs[i]) != lattice(runs[i - 1]) || column < runs[i].first) column = runs[i].first;
    for (; column <= runs[i].last(); column += runs[i].step) is_used[column] = 1;
  }

  Columns columns;
  for (column = 0; column < std::ssize(is_used); ++column) {
    if (is_used[column] != 0) columns.push_back(column);
  }
  return columns;
}

Pattern keeping_columns(const Pattern& pattern, const Columns& kept) {
  Columns place(pattern.impl().width);
  for (int64_t i = 0; i < std::ssize(kept); ++i) place[kept[i]] = i;
  Shape shape = pattern.shape();
  shape[-1] = std::ssize(kept);

  const RunRows& rows = pattern.impl().runs();
  HostVector<Run> lone;
  const auto fill = [&](RunRows& runs, int64_t row) {
    for (const Run run : rows[row]) {
      if (place[run.last()] - place[run.first] == run.last() - run.first) {
        runs.add(Run::of(place[run.first], run.count, run.step));
        continue;
      }
      // Columns between its own have gone, so it may no longer be evenly spaced.
      lone.clear();
      for (int64_t i = 0; i < run.count; ++i) lone.push_back(Run::of(place[run.at(i)], 1));
      runs.add_with_strides(lone);
    }
  };
  return pattern_by_rows(shape, fill, pattern.device());
}

}  // namespace lacuna::detail
