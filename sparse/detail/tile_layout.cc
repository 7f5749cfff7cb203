// Which tiles of a pattern hold entries.

#include <algorithm>
#include <utility>

#include "lacuna/sparse/detail/tile_plan.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

/// Finds the tiles of one row of tiles after another.
class TileFinder {
 public:
  TileFinder(const PatternImpl& pattern, int tile)
      : tile_rows(ceil_div(pattern.height, tile)),
        pattern_(pattern),
        tile_(tile),
        runs_(pattern.is_structured() ? &pattern.runs() : nullptr),
        csr_(pattern.is_structured() ? nullptr : &pattern.csr(Device::cpu())) {}

  void add_tile_row(RunRows& tiles, int64_t index) {
    const int64_t top = index % tile_rows * tile_, first = index / tile_rows * pattern_.height + top;
    const int64_t end = first + std::min<int64_t>(tile_, pattern_.height - top);
    spans_.clear();
    if (runs_ != nullptr)
      note_runs(first, end);
    else
      note_columns(first, end);
    std::ranges::sort(spans_);
    int64_t done = 0;
    for (const auto& [low, high] : spans_) {
      tiles.add(Run::of(std::max<int64_t>(low, done), high + 1 - std::max<int64_t>(low, done)));
      done = std::max<int64_t>(done, high + 1);
    }
  }

  const int64_t tile_rows;

 private:
  void note_runs(int64_t first, int64_t end) {
    RunRow above;
    for (int64_t row = first; row < end; ++row) {
      const RunRow runs = (*runs_)[row];
      for (std::size_t i = 0; i < runs.size(); ++i) {
        const Run run = runs[i];
        if (i < above.size() && above[i] == run) continue;
        if (run.step <= tile_) note(run.first, run.last());
        for (int64_t j = 0; run.step > tile_ && j < run.count; ++j) note(run.at(j), run.at(j));
      }
      above = runs;
    }
  }

  void note_columns(int64_t first, int64_t end) {
    const auto* offsets = elements<int64_t>(csr_->offsets);
    const auto* columns = elements<std::int32_t>(csr_->columns);
    for (int64_t entry = offsets[first]; entry < offsets[end]; ++entry) note(columns[entry], columns[entry]);
  }

  void note(int64_t first_column, int64_t last_column) {
    const int low = static_cast<int>(first_column) / tile_, high = static_cast<int>(last_column) / tile_;
    if (spans_.empty() || low > spans_.back().second + 1 || high + 1 < spans_.back().first) {
      spans_.emplace_back(low, high);
    } else {
      spans_.back() = {std::min(low, spans_.back().first), std::max(high, spans_.back().second)};
    }
  }

  const PatternImpl& pattern_;
  int tile_;
  const RunRows* runs_;
  const Csr* csr_;
  HostVector<std::pair<int, int>> spans_;
};

}  // namespace

const Pattern& tile_layout(const PatternImpl& pattern, int tile) {
  return pattern.plan<Pattern>(Device::cpu(), tile, [&] {
    TileFinder finder(pattern, tile);
    const Shape shape = concatenated(leading(pattern.shape, 2), {finder.tile_rows, ceil_div(pattern.width, tile)});
    return pattern_by_rows(
        shape, [&](RunRows& tiles, int64_t row) { finder.add_tile_row(tiles, row); }, pattern.device);
  });
}

bool has_at_most_tiles(const PatternImpl& pattern, int tile, int64_t limit) {
  TileFinder finder(pattern, tile);
  RunRows tiles(1);
  for (int64_t row = 0; row < pattern.matrices * finder.tile_rows && limit >= 0; ++row) {
    tiles.clear();
    finder.add_tile_row(tiles, row);
    limit -= entry_count(tiles.runs());
  }
  return limit >= 0;
}

}  // namespace lacuna::detail
