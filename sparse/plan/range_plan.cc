#include "lacuna/sparse/plan/range_plan.h"

#include <algorithm>

#include "lacuna/sparse/pattern/tile_layout.h"
#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

/// The GPU's lists have room for every tile, and launching its kernels takes as long as listing a few thousand here.
bool pays(const PatternImpl& layout) {
  constexpr int64_t kLeastTiles = 4096, kLeastSide = 16, kMostRoomPerTile = 4;
  return layout.nnz >= kLeastTiles && std::min(layout.height, layout.width) >= kLeastSide &&
         layout.height * layout.width <= kMostRoomPerTile * layout.nnz;
}

/// Bounds that the GPU could give only by making the host wait.
struct Survey {
  Survey(const PatternImpl& pattern, const HostVector<int64_t>& ranges, int tile) {
    for (int64_t top = 0; top < pattern.height; top += tile) {
      int64_t first_begin = INT64_MAX, last_begin = 0, first_end = INT64_MAX, last_end = 0;
      for (int64_t row = top; row < std::min(top + tile, pattern.height); ++row) {
        first_begin = std::min(first_begin, ranges[2 * row]), last_begin = std::max(last_begin, ranges[2 * row]);
        first_end = std::min(first_end, ranges[2 * row + 1]), last_end = std::max(last_end, ranges[2 * row + 1]);
      }
      const auto tiles_across = [&](int64_t begin, int64_t end) { return ceil_div(end, tile) - begin / tile; };
      const int64_t all = tiles_across(first_begin, last_end);
      const int64_t with_edges = tiles_across(first_begin, last_begin) + tiles_across(first_end, last_end);
      // The tiles between the beginnings and the ends are full, unless rows are missing. Then they share one mask.
      masks_per_row = std::max(masks_per_row, with_edges + 1);
      partial_tiles += top + tile > pattern.height ? all : std::min(all, with_edges);
      longest_row = std::max(longest_row, all);
    }
  }

  int64_t masks_per_row = 0, partial_tiles = 0, longest_row = 0;
};

}  // namespace

std::optional<KeptPlan> plan_as_ranges(const PatternImpl& pattern, int tile, Device device, bool is_forward_only) {
  const PatternImpl& layout = tile_layout(pattern, tile).impl();
  if (device.is_cpu() || pattern.matrices != 1 || !pattern.is_structured() || !pays(layout)) return {};
  const RunRows& runs = pattern.runs();
  HostVector<int64_t> ranges(2 * pattern.height);
  for (int64_t row = 0; row < pattern.height; ++row) {
    if (runs[row].empty()) continue;
    const Run run = runs[row][0];
    if (runs[row].size() > 1 || run.step != 1) return {};
    ranges[2 * row] = run.first, ranges[2 * row + 1] = run.last() + 1;
  }

  const Survey survey(pattern, ranges, tile);
  const Tensor given = upload(ranges, DType::i64, device);
  Selected selected{};
  selected.given = elements<int64_t>(given);
  selected.matrices = 1, selected.rows = pattern.height, selected.columns = pattern.width, selected.is_ranges = true;
  gpu::select(device.index());
  KeptPlan plan = RangePlanKernels::cuda.plan(selected, tile, is_forward_only, survey.masks_per_row);

  // Columns are taken to be as full as the rows.
  const auto width = static_cast<double>(layout.width);
  for (TileLists* lists : {&plan.forward, &plan.by_row, &plan.by_column, &plan.by_column_pairs}) {
    lists->most_partial_tiles = survey.partial_tiles;
    lists->mean_band *= static_cast<double>(layout.nnz) / static_cast<double>(layout.height) / width;
    lists->longest_band = ceil_div(lists->longest_band * survey.longest_row, layout.width);
  }
  return plan;
}

}  // namespace lacuna::detail
