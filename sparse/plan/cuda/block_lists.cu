#include <bit>
#include <cub/warp/warp_scan.cuh>

#include "lacuna/sparse/pattern/cuda/segments.cuh"
#include "lacuna/sparse/plan/cuda/block_lists.cuh"

namespace lacuna::detail::cuda {
namespace {

constexpr int kWarps = 4, kWords = 1024;

/// Copies a list that is tidy already, as top_blocks() leaves long ones, and returns its length. Otherwise it is -1.
__device__ int copy_if_tidy(int32_t* out, const int64_t* given, const BlockLists& lists, int end) {
  int count = 0;
  bool is_tidy = true;
#pragma unroll 4
  for (int64_t i = threadIdx.x % kWarp; i < lists.listed; i += kWarp) {
    const int64_t block = given[i], before = i == 0 ? -1 : given[i - 1];
    const bool is_next = block > before && block >= i && block < lists.block_count && block * lists.block_size < end &&
                         (i == 0 || before >= 0);
    if (is_next) out[i] = static_cast<int32_t>(block), ++count;
    is_tidy = is_tidy && (is_next || block == -1);
  }
  __syncwarp();
  return __all_sync(kWholeWarp, is_tidy) ? __reduce_add_sync(kWholeWarp, count) : -1;
}

/// A warp sets a bit for each block of its list, and reads the bits back in order.
__global__ void tidy_kernel(const __grid_constant__ BlockLists lists, const char* op, BadIndex* report) {
  using Scan = cub::WarpScan<int>;
  __shared__ unsigned bitmaps[kWarps][kWords];
  __shared__ Scan::TempStorage scans[kWarps];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  unsigned* bits = bitmaps[warp];
  for (int64_t list = thread_index() / kWarp; list < lists.matrices * lists.lists; list += thread_count() / kWarp) {
    int64_t matrix = list;
    const int64_t last_query = min((take_digit(matrix, lists.lists) + 1) * lists.queries, lists.rows) - 1;
    const int end = lists.range(matrix, last_query).end;
    int32_t* out = lists.blocks + list * lists.most_blocks();
    const int copied = copy_if_tidy(out, lists.given + list * lists.listed, lists, end);
    int count = max(copied, 0);
    for (int64_t first = 0; copied < 0 && first < lists.block_count; first += 32 * kWords) {
      const auto words =
          static_cast<int>(round_up(min(ceil_div(lists.block_count - first, 32), int64_t{kWords}), kWarp));
      for (int word = lane; word < words; word += kWarp) bits[word] = 0;
      __syncwarp();
      for (int64_t i = lane; i < lists.listed; i += kWarp) {
        const int64_t block = lists.given[list * lists.listed + i];
        if (block < -1 || block >= lists.block_count) {
          if (op != nullptr) report_bad_index(report, op, block, lists.block_count);
        } else if (block >= first && block < first + 32 * kWords && block * lists.block_size < end) {
          atomicOr(bits + (block - first) / 32, 1U << block % 32);
        }
      }
      __syncwarp();
      for (int word = lane; word < words; word += kWarp) {
        int before = 0, total = 0;
        Scan(scans[warp]).ExclusiveSum(__popc(bits[word]), before, total);
        for (unsigned rest = bits[word]; rest != 0; rest &= rest - 1)
          out[count + before++] = static_cast<int32_t>(first) + 32 * word + __ffs(rest) - 1;
        count += total;
      }
    }
    if (lane == 0) lists.counts[list] = count;
  }
}

/// For short lists. Each has a team, with a lane for each of its blocks, which counts those that come before it.
__global__ void rank_kernel(const __grid_constant__ BlockLists lists, int team, const char* op, BadIndex* report) {
  const int slot = threadIdx.x & (team - 1);
  const int64_t count = lists.matrices * lists.lists, own = thread_index() >> (__ffs(team) - 1),
                list = min(own, count - 1);
  int64_t matrix = list;
  const int64_t last_query = min((take_digit(matrix, lists.lists) + 1) * lists.queries, lists.rows) - 1;
  const int64_t given = slot < lists.listed ? lists.given[list * lists.listed + slot] : -1;
  const bool is_bad = given < -1 || given >= lists.block_count;
  if (is_bad && op != nullptr) report_bad_index(report, op, given, lists.block_count);
  constexpr int kNone = INT32_MAX;
  int block = is_bad || given < 0 || given * lists.block_size >= lists.range(matrix, last_query).end
                  ? kNone
                  : static_cast<int>(given);
  for (int other = 0; other < team; ++other) {
    if (__shfl_sync(kWholeWarp, block, other, team) == block && other < slot) block = kNone;
  }
  int before = 0, kept = 0;
  for (int other = 0; other < team; ++other) {
    const int found = __shfl_sync(kWholeWarp, block, other, team);
    before += found < block, kept += found != kNone;
  }
  if (own == list && block != kNone) lists.blocks[list * lists.most_blocks() + before] = block;
  if (own == list && slot == 0) lists.counts[list] = kept;
}

/// A key is a matrix and a block. An empty slot's comes after them all.
__global__ void keys_kernel(const __grid_constant__ BlockLists lists, Takers takers, int64_t* keys, int64_t count) {
  for (int64_t at = thread_index(); at < count; at += thread_count()) {
    int64_t matrix = at;
    const int64_t slot = take_digit(matrix, takers.most_blocks), own = take_digit(matrix, takers.lists);
    const int64_t list = matrix * lists.lists + takers.first_list + own;
    keys[at] = slot < lists.counts[list] ? matrix * lists.block_count + lists.blocks_of(list)[slot]
                                         : lists.matrices * lists.block_count;
  }
}

}  // namespace

BlockLists tidy_lists(const Selected& selected, const char* op, PlanMemory& memory) {
  BlockLists lists{selected};
  if (selected.is_ranges) return lists;
  const int64_t count = selected.matrices * selected.lists;
  lists.blocks = memory.allocate<int32_t>({count, selected.most_blocks()});
  lists.counts = memory.allocate<int32_t>({count});
  if (const auto team = static_cast<int>(std::bit_ceil<uint64_t>(selected.listed)); selected.listed <= kWarp)
    launch(rank_kernel, Grid::of_threads(count * team), lists, team, op, bad_index_report());
  else
    launch(tidy_kernel, Grid(ceil_div(count, kWarps), kWarps * kWarp), lists, op, bad_index_report());
  return lists;
}

Takers find_takers(const BlockLists& lists, int64_t first_list, int64_t count, PlanMemory& memory) {
  Takers takers{nullptr, nullptr, nullptr, lists.block_count, lists.most_blocks(), first_list, count};
  const int64_t slots = lists.matrices * count * lists.most_blocks(), last = lists.matrices * lists.block_count;
  const Buffer keys({slots}, DType::i64, device());
  launch(keys_kernel, Grid::of_threads(slots), lists, takers, elements<int64_t>(keys), slots);
  auto *places = memory.allocate<int64_t>({slots}), *offsets = memory.allocate<int64_t>({last + 1});
  takers.keys = elements<int64_t>(memory.keep(group_by_key(places, offsets, keys, last)));
  takers.places = places, takers.offsets = offsets;
  return takers;
}

}  // namespace lacuna::detail::cuda
