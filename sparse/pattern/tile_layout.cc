#include "lacuna/sparse/pattern/tile_layout.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/sparse/pattern/csr.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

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
    if (!std::ranges::is_sorted(spans_)) std::ranges::stable_sort(spans_);  // A merge sort suits its sorted stretches.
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
      if (same_runs(runs, above)) continue;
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
    const auto* columns = elements<int32_t>(csr_->columns);
    for (int64_t entry = offsets[first]; entry < offsets[end]; ++entry) note(columns[entry], columns[entry]);
  }

  int tile_of(int64_t column) const {
    const auto side = static_cast<unsigned>(tile_);
    return std::has_single_bit(side) ? static_cast<int>(column >> std::countr_zero(side))
                                     : static_cast<int>(column) / tile_;
  }

  void note(int64_t first_column, int64_t last_column) {
    const int low = tile_of(first_column), high = tile_of(last_column);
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

Shape layout_shape(const PatternImpl& pattern, int tile) {
  return concatenated(leading(pattern.shape, 2), {ceil_div(pattern.height, tile), ceil_div(pattern.width, tile)});
}

/// A lower bound on the tiles of 16, 32 or 64, by which a large graph on a GPU is seen to be scattered without a copy
/// on the host. It is 0 for other patterns.
int64_t least_tiles(const PatternImpl& pattern, int tile) {
  constexpr int kSmall = 16;
  constexpr int64_t kFewEntries = 1 << 14;
  if (!pattern.is_listed_on_a_gpu() || pattern.matrices != 1 || pattern.nnz <= kFewEntries) return 0;
  const auto tile_of = [](const Tensor& lines) { return to(to(lines, DType::f64) / kSmall, DType::i64); };
  const auto count = [&] {
    const Tensor &rows = entry_rows(pattern, pattern.device), &columns = pattern.csr(pattern.device).columns;
    return Pattern::from_coo(tile_of(rows), tile_of(columns), layout_shape(pattern, kSmall)).nnz();
  };
  return pattern.plan(pattern.device, 0, count) * kSmall * kSmall / tile / tile;
}

/// Calls visit(column of tiles, the part of a run in it) for each such part of a row, from left to right.
template <class Visit>
void for_parts(RunRow row, int tile, const Visit& visit) {
  for (Run rest : row) {
    while (rest.count > 0) {
      const int64_t column = rest.first / tile, edge = (column + 1) * tile;
      if (rest.last() < edge) {
        visit(column, rest);
        break;
      }
      visit(column, rest.within(0, edge));
      rest = rest.within(edge, INT32_MAX);
    }
  }
}

/// Whether it is certain that under a tenth of the entries lie in tiles that hold at least so many. All but a few of
/// those entries would share a tile of 16 with an earlier one.
bool is_scattered(const PatternImpl& pattern, int tile, int64_t least) {
  const int64_t sharing = pattern.nnz - least_tiles(pattern, 16), small_tiles = tile * tile / (16 * 16);
  return 10.0 * static_cast<double>(sharing) * least < static_cast<double>(pattern.nnz) * (least - small_tiles);
}

}  // namespace

const Pattern& tile_layout(const PatternImpl& pattern, int tile) {
  return pattern.plan<Pattern>(Device::cpu(), tile, [&] {
    TileFinder finder(pattern, tile);
    const auto fill = [&](RunRows& tiles, int64_t row) { finder.add_tile_row(tiles, row); };
    return sized_pattern_by_rows(layout_shape(pattern, tile), fill, pattern.device);
  });
}

bool has_at_most_tiles(const PatternImpl& pattern, int tile, int64_t limit) {
  if (least_tiles(pattern, tile) > limit) return false;
  TileFinder finder(pattern, tile);
  const Shape shape = layout_shape(pattern, tile);
  const int64_t count = checked_pattern_shape(shape);
  RunRows tiles(count);
  for (int64_t row = 0; row < count && limit >= 0; ++row) {
    finder.add_tile_row(tiles, row);
    tiles.end_row();
    limit -= entry_count(tiles[row]);
  }
  if (limit < 0) return false;
  // Whoever asks will want it next.
  pattern.plan<Pattern>(Device::cpu(), tile, [&] { return make_pattern(shape, std::move(tiles), pattern.device); });
  return true;
}

std::pair<Pattern, Pattern> split_by_tiles(const PatternImpl& pattern, int tile, int64_t least) {
  if (is_scattered(pattern, tile, least)) {
    return {pattern_by_rows(
                pattern.shape, [](RunRows& /*runs*/, int64_t /*row*/) {}, pattern.device),
            make_pattern(pattern.shape, pattern.csr(pattern.device))};
  }
  const RunRows& runs = pattern.runs();
  RunRows tiled(runs.size()), scattered(runs.size());
  HostVector<int32_t> counts(ceil_div(pattern.width, tile));
  for (int64_t top = 0, bottom = 0; top < runs.size(); top = bottom) {
    bottom = top + std::min<int64_t>(tile, pattern.height - top % pattern.height);
    for (int64_t row = top; row < bottom; ++row)
      for_parts(runs[row], tile, [&](int64_t column, Run part) { counts[column] += part.count; });
    for (int64_t row = top; row < bottom; ++row) {
      for_parts(runs[row], tile,
                [&](int64_t column, Run part) { (counts[column] >= least ? tiled : scattered).add(part); });
      tiled.end_row();
      scattered.end_row();
    }
    for (int64_t row = top; row < bottom; ++row)
      for_parts(runs[row], tile, [&](int64_t column, Run /*part*/) { counts[column] = 0; });
  }
  return {make_pattern(pattern.shape, std::move(tiled), pattern.device),
          make_pattern(pattern.shape, std::move(scattered), pattern.device)};
}

}  // namespace lacuna::detail
