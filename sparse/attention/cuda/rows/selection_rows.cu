// Launches the row kernel on a selection. The keys of a block share its list of takers, so no entry is ever listed.

#include "lacuna/sparse/attention/cuda/rows/row_kernel.cuh"
#include "lacuna/sparse/attention/cuda/selections.cuh"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail::cuda {
namespace selection_rows {  // The linker needs the kernels' names.

constexpr int kKeysPerHull = 64;

struct SelectedSplit : Split {
  static constexpr bool kIsSelected = true;

  /// A query's keys, or the queries that may see a key.
  struct Line {
    Line() = default;
    __device__ Line(const SelectedSplit& split, bool by_row, int64_t own_matrix, int64_t task)
        : work(&split), matrix(own_matrix), own(static_cast<int>(task)), is_row(by_row) {
      const BlockLists& lists = split.selected;
      if (lists.is_ranges) {
        const Selected::Range range =
            by_row ? lists.range(matrix, own)
                   : split.hulls[matrix * ceil_div(lists.columns, kKeysPerHull) + own / kKeysPerHull];
        first = range.begin, count = max(range.end - range.begin, 0);
      } else if (by_row) {
        first = (matrix * lists.lists + own / lists.queries) * lists.most_blocks();
        count = lists.pieces_of(matrix, own, 1);
      } else {
        const int64_t within = take_digit(task, lists.block_size);
        const Takers::Task piece = split.takers.task(matrix, task);
        const int64_t key = piece.block * lists.block_size + within;
        first = piece.begin, own = static_cast<int>(key), is_whole = piece.is_whole, count = 0;
        if (key >= lists.columns || piece.begin == piece.end) return;
        const int64_t last = int64_t{split.takers.at(piece.end - 1).list} * lists.queries;
        count =
            static_cast<int>((piece.end - 1 - first) * lists.queries + min(lists.rows - last, int64_t{lists.queries}));
      }
    }

    __device__ int column(int index) const {
      const BlockLists& lists = work->selected;
      if (lists.is_ranges) return static_cast<int>(first) + index;
      const int size = is_row ? lists.block_size : lists.queries, entry = size == 1 ? index : index / size;
      return ((is_row ? lists.blocks[first + entry] : work->takers.at(first + entry).list) - entry) * size + index;
    }

    __device__ bool is_seen_by(int query) const {
      const Selected::Range range = work->selected.range(matrix, query);
      return range.begin <= own && own < range.end;
    }

    const SelectedSplit* work;
    int64_t matrix, first;
    int own, count;
    bool is_row, is_whole = true;
  };

  BlockLists selected;
  Takers takers = {};
  /// For ranges: from the first to the last query that sees any of a stretch of keys.
  Selected::Range* hulls = nullptr;
};

__global__ void hull_kernel(const __grid_constant__ Selected selected, Selected::Range* hulls, int64_t count,
                            Lanes warp) {
  warp.for_tasks(count, [&](int64_t task) {
    int64_t matrix = task;
    const int64_t left = take_digit(matrix, ceil_div(selected.columns, kKeysPerHull)) * kKeysPerHull;
    int begin = INT32_MAX, end = 0;
    for (int64_t query = warp.lane(); query < selected.rows; query += kWarp) {
      const Selected::Range range = selected.range(matrix, query);
      if (max(int64_t{range.begin}, left) < min(int64_t{range.end}, left + kKeysPerHull))
        begin = min(begin, static_cast<int>(query)), end = static_cast<int>(query) + 1;
    }
    begin = __reduce_min_sync(kWholeWarp, begin), end = __reduce_max_sync(kWholeWarp, end);
    if (warp.lane() == 0) hulls[task] = {begin, end};
  });
}

template <Pass kPass>
void run_pass(const AttentionProblem& p, const SelectedSplit& split, int64_t heads) {
  with_float_type(p.dtype, [&]<class T>() {
    Grid grid = split.team.grid(split.tasks());
    grid.layers = static_cast<unsigned>(heads / split.together);
    launch_attention(p.route.sliced_rows ? lines_kernel<T, kPass, Variant::sliced, kInFlight, SelectedSplit>
                                         : lines_kernel<T, kPass, Variant::general, kInFlight, SelectedSplit>,
                     grid, link_options(p, kPass, split.team), p, split);
  });
}

}  // namespace selection_rows

void attend_by_rows(const AttentionProblem& p, const BlockLists& lists, bool is_backward) {
  using namespace selection_rows;
  SelectedSplit split{split_of(p, p.q.rows, 0, p.head_count, nullptr), lists};
  if (!is_backward) return run_pass<Pass::forward>(p, split, p.head_count);
  const Buffer records({p.head_count, p.q.rows, 4}, compute_dtype(p.dtype), device());
  split.records = records.data_ptr();
  run_pass<Pass::rows>(p, split, p.head_count);

  PlanMemory memory;
  int64_t lines = p.k.rows;
  if (lists.is_ranges) {
    const int64_t count = lists.matrices * ceil_div(lists.columns, kKeysPerHull);
    const Lanes warp(kWarp);
    launch(hull_kernel, warp.grid(count), lists, split.hulls = memory.allocate<Selected::Range>({count}), count, warp);
  } else {
    constexpr int64_t kShortestPiece = 256, kLongestPiece = 2048;
    split.takers = find_takers(lists, 0, lists.lists, memory);
    const int64_t mean = ceil_div(lists.rows * lists.most_blocks(), lists.block_count);
    // The pieces of a long column add up in any order.
    if (!is_deterministic())
      split.takers.cut_into(ceil_div(std::clamp(4 * mean, kShortestPiece, kLongestPiece), lists.queries));
    lines = split.takers.tasks() * lists.block_size;
  }
  const int64_t together = std::min(p.heads_at_once, p.head_count);
  for (int64_t head = 0; head < p.head_count; head += together) {
    const int64_t heads = std::min(together, p.head_count - head);
    static_cast<Split&>(split) = split_of(p, lines, head, heads, records.data_ptr());
    run_pass<Pass::columns>(p, split, heads);
  }
}

}  // namespace lacuna::detail::cuda
