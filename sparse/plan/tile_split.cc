#include "lacuna/sparse/plan/tile_split.h"

#include "lacuna/sparse/pattern/tile_layout.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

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

std::pair<Pattern, Pattern> split_by_tiles(const PatternImpl& pattern, int tile, int64_t least) {
  if (is_scattered(pattern, tile, least)) {
    return {pattern_by_rows(
                pattern.shape, [](RunRows& /*runs*/, int64_t /*row*/) {}, pattern.device),
            make_pattern(pattern.shape, pattern.csr(pattern.device))};
  }
  const RunRows& runs = pattern.runs();
  RunRows tiled(runs.size()), scattered(runs.size());
  HostVector<std::int32_t> counts(ceil_div(pattern.width, tile));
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
