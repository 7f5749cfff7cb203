// A selection's lists of tiles, made on the GPU. The blocks say which tiles to consider, and the ranges what each
// holds.

#include <thrust/binary_search.h>
#include <thrust/execution_policy.h>

#include "lacuna/sparse/plan/cuda/block_lists.cuh"

namespace lacuna::detail::cuda {
namespace {

constexpr int kLargestTile = 64, kEdgesPerRow = 4, kMostGroups = 4;

/// Along a row of tiles, what the ranges cover changes only at the tile where one begins or ends, and at the next.
/// So the tiles from one such edge to the next share a mask.
struct RangeTiles {
  __device__ int edge_count() const { return kEdgesPerRow * tile; }
  __device__ int64_t start(int64_t matrix, int64_t row) const {
    return ((matrices > 1 ? matrix : 0) * rows + row) * edge_count();
  }

  __device__ int32_t number(int64_t matrix, int64_t row, int64_t column) const {
    if (row >= rows) return kAbsentTile;
    const int32_t *first = edges + start(matrix, row), *end = first + edge_count();
    if (column < first[0] || column >= end[-1]) return kAbsentTile;
    return numbers[thrust::upper_bound(thrust::seq, first, end, column) - 1 - edges];
  }

  int tile;
  int64_t matrices, rows, columns, masks_per_row;
  int32_t *edges, *numbers;
  uint64_t *masks, *turned_masks;  ///< Each is null if no list needs it.
};

__device__ uint64_t bits_below(int64_t count) {
  return count <= 0 ? 0 : count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}

/// A block takes a row of tiles, with a thread for each edge and then a warp for each mask.
__global__ void range_kernel(const __grid_constant__ Selected selected, const __grid_constant__ RangeTiles work) {
  __shared__ Selected::Range ranges[kLargestTile];
  __shared__ int32_t edges[kEdgesPerRow * kLargestTile], sorted[kEdgesPerRow * kLargestTile], used;
  const int tile = work.tile, own = threadIdx.x, lane = own % kWarp, count = work.edge_count();
  const int64_t query = blockIdx.x % work.rows * tile + own / kEdgesPerRow, start = int64_t{blockIdx.x} * count;
  const Selected::Range range =
      query < selected.rows ? selected.range(blockIdx.x / work.rows, query) : Selected::Range{};
  const unsigned key = own % 2 == 0 ? range.begin : range.end;
  const int32_t edge = edges[own] = static_cast<int32_t>((key + (own % 4 < 2 ? 0 : tile - 1)) / tile);
  if (own % kEdgesPerRow == 0) ranges[own / kEdgesPerRow] = range;
  if (own == 0) used = 0;
  __syncthreads();
  int rank = 0;
#pragma unroll 8
  for (int other = 0; other < count; ++other) rank += edges[other] < edge || (edges[other] == edge && other < own);
  work.edges[start + rank] = sorted[rank] = edge;
  __syncthreads();

  const uint64_t whole = bits_below(tile);
  for (int at = own / kWarp; at + 1 < count; at += count / kWarp) {
    if (sorted[at] == sorted[at + 1]) continue;
    const int64_t left = int64_t{sorted[at]} * tile;
    const auto word_of = [&](int row) {
      return whole & bits_below(ranges[row].end - left) & ~bits_below(ranges[row].begin - left);
    };
    const uint64_t low = word_of(lane % tile), high = word_of((lane + kWarp) % tile);
    int32_t number = __any_sync(kWholeWarp, (low | high) != 0) ? kFullTile : kAbsentTile;
    if (number == kFullTile && !__all_sync(kWholeWarp, (low & high) == whole)) {
      number = static_cast<int32_t>(blockIdx.x * work.masks_per_row) +
               __shfl_sync(kWholeWarp, lane == 0 ? atomicAdd(&used, 1) : 0, 0);
      for (int row = lane; work.masks != nullptr && row < tile; row += kWarp)
        work.masks[int64_t{number} * tile + row] = row < kWarp ? low : high;
      for (int column = 0; work.turned_masks != nullptr && column < tile; ++column) {
        const uint64_t word = __ballot_sync(kWholeWarp, (low >> column & 1) != 0) |
                              uint64_t{__ballot_sync(kWholeWarp, (high >> column & 1) != 0)} << kWarp;
        if (lane == 0) work.turned_masks[int64_t{number} * tile + column] = word & whole;
      }
    }
    if (lane == 0) work.numbers[start + at] = number;
  }
}

/// One direction's lists. A block or a list of blocks is `spread` tiles along a band, and `bands_alike` bands across.
struct Listing {
  RangeTiles ranges;
  Takers takers;
  bool owns_keys;
  int groups;
  int64_t bands, spread, bands_alike, room_per_band;
  int64_t *offsets, *ends;
  int32_t *steps, *order;
};

/// A warp takes a band, and each lane one of its candidates.
__global__ void list_kernel(const __grid_constant__ BlockLists lists, const __grid_constant__ Listing work) {
  const RangeTiles& ranges = work.ranges;
  const int lane = threadIdx.x % kWarp;
  for (int64_t task = thread_index() / kWarp; task < lists.matrices * work.bands; task += thread_count() / kWarp) {
    int64_t matrix = task, begin = task * work.room_per_band, first = 0, count = 0;
    const int64_t band = take_digit(matrix, work.bands), top = band * work.groups;
    if (lists.is_ranges && work.owns_keys) {
      count = ranges.rows;
    } else if (lists.is_ranges) {
      first = ranges.columns;
      for (int64_t row = top; row < min(top + work.groups, ranges.rows); ++row) {
        first = min(first, int64_t{ranges.edges[ranges.start(matrix, row)]});
        count = max(count, int64_t{ranges.edges[ranges.start(matrix, row + 1) - 1]});
      }
      count -= first;
    } else if (work.owns_keys) {
      const int64_t* offsets = work.takers.offsets + matrix * lists.block_count + band / work.bands_alike;
      first = offsets[0], count = (offsets[1] - first) * work.spread;
      begin = first * work.bands_alike * work.spread + band % work.bands_alike * count;
    } else {
      first = matrix * lists.lists + band / work.bands_alike, count = lists.counts[first] * work.spread;
    }

    int64_t end = begin;
    for (int64_t candidate = lane; candidate - lane < count; candidate += kWarp) {
      // Bands of keys that begin with the same queries share those in the cache, and causal ones all have the last.
      int64_t other = lists.is_ranges && work.owns_keys ? count - 1 - candidate : first + candidate;
      if (!lists.is_ranges && candidate < count) {
        int64_t entry = candidate;
        other = take_digit(entry, work.spread);
        other += work.spread * (work.owns_keys ? work.takers.at(first + entry).list : lists.blocks_of(first)[entry]);
      }
      int32_t numbers[kMostGroups];
      bool is_taken = false;
#pragma unroll
      for (int group = 0; group < kMostGroups; ++group) {
        numbers[group] = candidate >= count || group >= work.groups ? kAbsentTile
                         : work.owns_keys                           ? ranges.number(matrix, other, top + group)
                                                                    : ranges.number(matrix, top + group, other);
        is_taken = is_taken || numbers[group] != kAbsentTile;
      }
      const unsigned taken = __ballot_sync(kWholeWarp, is_taken);
      int32_t* step = work.steps + (end + __popc(taken & ((1U << lane) - 1))) * (work.groups + 1);
      if (is_taken) step[0] = static_cast<int32_t>(other);
#pragma unroll
      for (int group = 0; group < kMostGroups; ++group) {
        if (is_taken && group < work.groups) step[1 + group] = numbers[group];
      }
      end += __popc(taken);
    }
    if (lane == 0) work.offsets[task] = begin, work.ends[task] = end;
  }
}

/// A warp finds a band's place among those of its matrix, longest first.
__global__ void order_kernel(const __grid_constant__ Listing work, int64_t tasks) {
  for (int64_t task = thread_index() / kWarp; task < tasks; task += thread_count() / kWarp) {
    const int64_t first = task / work.bands * work.bands, own = work.ends[task] - work.offsets[task];
    int rank = 0;
    for (int64_t other = first + threadIdx.x % kWarp; other < first + work.bands; other += kWarp) {
      const int64_t length = work.ends[other] - work.offsets[other];
      rank += length > own || (length == own && other < task);
    }
    rank = across_lanes(rank, Plus());
    if (threadIdx.x % kWarp == 0) work.order[first + rank] = static_cast<int32_t>(task - first);
  }
}

TileLists list_tiles(const BlockLists& lists, const RangeTiles& ranges, bool owns_keys, int groups,
                     PlanMemory& memory) {
  const int tile = ranges.tile, across = owns_keys ? lists.block_size : lists.queries;
  const int64_t own = owns_keys ? ranges.columns : ranges.rows, streamed = owns_keys ? ranges.rows : ranges.columns;
  while (!lists.is_ranges && across % (groups * tile) != 0) groups /= 2;
  Listing work{ranges, {}, owns_keys, groups, ceil_div(own, groups)};
  work.spread = (owns_keys ? lists.queries : lists.block_size) / tile;
  work.bands_alike = across / (groups * tile);
  work.room_per_band = lists.is_ranges ? streamed : lists.most_blocks() * work.spread;
  int64_t most_steps = work.bands * work.room_per_band;
  if (!lists.is_ranges && owns_keys) {
    work.takers = find_takers(lists, 0, lists.lists, memory);
    most_steps = lists.lists * work.bands_alike * work.room_per_band;
  }
  const int64_t tasks = lists.matrices * work.bands;
  work.offsets = memory.allocate<int64_t>({2, tasks}), work.ends = work.offsets + tasks;
  work.steps = memory.allocate<int32_t>({lists.matrices, most_steps, groups + 1});
  work.order = memory.allocate<int32_t>({tasks});
  const Grid warps(ceil_div(tasks, 4), 4 * kWarp);
  launch(list_kernel, warps, lists, work);
  launch(order_kernel, warps, work, tasks);
  return {.offsets = work.offsets,
          .ends = work.ends,
          .steps = work.steps,
          .order = work.order,
          .masks = owns_keys ? ranges.turned_masks : ranges.masks,
          .bands = work.bands,
          .groups = groups,
          .longest_band = ceil_div(most_steps, work.bands),
          .mean_band = static_cast<double>(most_steps) / static_cast<double>(work.bands),
          .most_steps = most_steps,
          .most_partial_tiles = most_steps * groups};
}

RangeTiles find_range_tiles(const BlockLists& lists, int tile, Walk walk, PlanMemory& memory) {
  RangeTiles ranges{tile, lists.is_ranges ? lists.matrices : 1, ceil_div(lists.rows, tile),
                    ceil_div(lists.columns, tile)};
  // Without ranges of their own, a tile's rows all begin at 0 and end within a tile's width of each other.
  ranges.masks_per_row = std::min<int64_t>(ranges.columns, kEdgesPerRow * (lists.is_ranges ? tile : 1));
  const int64_t rows = ranges.matrices * ranges.rows;
  ranges.edges = memory.allocate<int32_t>({rows, kEdgesPerRow * tile});
  ranges.numbers = memory.allocate<int32_t>({rows, kEdgesPerRow * tile});
  if (walk != Walk::one_pass) ranges.masks = memory.allocate<uint64_t>({rows, ranges.masks_per_row, tile});
  if (walk != Walk::forward) ranges.turned_masks = memory.allocate<uint64_t>({rows, ranges.masks_per_row, tile});
  launch(range_kernel, Grid(rows, kEdgesPerRow * tile), lists, ranges);
  return ranges;
}

}  // namespace

TilePlan plan_tiles(const BlockLists& lists, int tile, Walk walk, PlanMemory& memory) {
  const RangeTiles ranges = find_range_tiles(lists, tile, walk, memory);
  const int groups = lists.rows <= tile ? 1 : tile == 16 ? 4 : 2;
  TilePlan plan{};
  if (walk == Walk::forward) plan.forward = list_tiles(lists, ranges, false, groups, memory);
  if (walk == Walk::one_pass) plan.by_column_pairs = list_tiles(lists, ranges, true, 2, memory);
  if (walk == Walk::two_passes) {
    plan.by_row = list_tiles(lists, ranges, false, tile == 64 ? 1 : groups, memory);
    plan.by_column = list_tiles(lists, ranges, true, tile == 64 ? 1 : groups, memory);
  }
  return plan;
}

}  // namespace lacuna::detail::cuda
