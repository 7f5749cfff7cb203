// Scores blocks of keys and keeps each query's best, in one kernel.
//
// A block of threads takes 16 queries through their summaries, 256 at a time. Its warps score those together, and then
// each sifts the scores of four queries. Only what beats a query's bar is kept, and when too much has been, the bar
// is raised to about the score that the last of the wanted blocks has so far.

#include "lacuna/ops/detail/sort_kernels.h"
#include "lacuna/sparse/attention/cuda/choice/row_products.cuh"
#include "lacuna/sparse/attention/cuda/linked.cuh"
#include "lacuna/sparse/attention/kernels/choice.h"
#include "lacuna/sparse/plan/cuda/block_lists.cuh"

namespace lacuna::detail {
namespace choice {  // The linker needs the kernels' names.

using namespace cuda;
using Reach = BlockChoice::Reach;

constexpr int kQueries = 16, kWarps = 4, kStep = 64 * kWarps, kPerLaneInStep = kStep / kWarp;
constexpr int kRowPadding = 8;  // Keeps the stores of a warp's products in different banks.

struct Choosing : BlockChoice {
  /// What has beaten the bars: [lists, 2 * wanted] of each.
  void* ranks;
  int* blocks;
  int ring;  ///< The last so many summaries' scores are at hand. It is a power of two.
  BadIndex* report;
};

template <class Rank>
__device__ Rank highest_in_warp(Rank x) {
  if constexpr (sizeof(Rank) == 4)
    return __reduce_max_sync(kWholeWarp, x);
  else
    return across_lanes(x, [](Rank a, Rank b) { return max(a, b); });
}

/// A warp's work on one query's list. A rank is higher the better its score, and 0 for a block that is out.
template <class Rank>
class Sieve {
 public:
  struct State {
    Rank bar;
    int kept;
  };

  __device__ Sieve(const Choosing& work, int64_t list, State state)
      : state(state),
        wanted_(work.wanted),
        ranks_(static_cast<Rank*>(work.ranks) + 2 * list * wanted_),
        blocks_(work.blocks + 2 * list * wanted_),
        best_(work.lists + list * work.count + work.first + work.last) {}

  /// Lane l's i-th rank is that of the block `first` + 32 i + l. The last call writes the list.
  __device__ void sift(Rank (&fresh)[kPerLaneInStep], int first, int count, bool is_last) {
    int passing = 0;
#pragma unroll
    for (Rank& rank : fresh) rank = rank > state.bar ? rank : 0, passing += rank != 0;
    const bool overflows = state.kept + __reduce_add_sync(kWholeWarp, passing) > (is_last ? wanted_ : 2 * wanted_);
    const auto for_fresh = [&](const auto& take) {
#pragma unroll
      for (int i = 0; i < kPerLaneInStep; ++i) {
        if (i * kWarp < count) take(fresh[i], first + i * kWarp + lane());
      }
    };
    if (!overflows && !is_last) return for_fresh([&](Rank rank, int block) { keep(rank != 0, rank, block, false); });

    // Ties go to the lower block, which comes first.
    int ties = overflows ? raise_bar(fresh, is_last ? wanted_ : wanted_ + wanted_ / 4) : INT32_MAX;
    const auto take = [&](Rank rank, int block) {
      __syncwarp();  // The lanes have read what they may now overwrite.
      const unsigned tied = __ballot_sync(kWholeWarp, rank == state.bar);
      keep(rank > state.bar || (rank == state.bar && before_lane(tied) < ties), rank, block, is_last);
      ties -= __popc(tied);
    };
    const int earlier = state.kept;
    state.kept = 0;
    for (int at = lane(); at - lane() < earlier; at += kWarp)
      take(at < earlier ? ranks_[at] : 0, at < earlier ? blocks_[at] : 0);
    for_fresh(take);
  }

  State state;

 private:
  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static int before_lane(unsigned lanes) { return __popc(lanes & ((1U << lane()) - 1)); }

  __device__ void keep(bool is_kept, Rank rank, int block, bool is_last) {
    const unsigned kept = __ballot_sync(kWholeWarp, is_kept);
    const int at = state.kept + before_lane(kept);
    if (is_kept && is_last) best_[at] = block;
    if (is_kept && !is_last) ranks_[at] = rank, blocks_[at] = block;
    state.kept += __popc(kept);
  }

  /// Halves its way to a bar that from `wanted` to `most` ranks reach, and returns how many may tie with that.
  __device__ int raise_bar(const Rank (&fresh)[kPerLaneInStep], int most) {
    const auto for_ranks = [&](const auto& visit) {
#pragma unroll
      for (const Rank rank : fresh) visit(rank);
#pragma unroll 8
      for (int at = lane(); at < state.kept; at += kWarp) visit(ranks_[at]);
    };
    const auto count_above = [&](Rank bar) {
      int count = 0;
      for_ranks([&](Rank rank) { count += rank > bar; });
      return __reduce_add_sync(kWholeWarp, count);
    };
    Rank own_best = 0;
    for_ranks([&](Rank rank) { own_best = max(own_best, rank); });
    if (wanted_ <= kWarp) state.bar = max(state.bar, ~highest_in_warp(~own_best));
    for (Rank high = highest_in_warp(own_best); state.bar < high;) {
      const Rank below = state.bar + (high - state.bar) / 2;
      const int count = count_above(below);
      count < wanted_ ? high = below : state.bar = below + 1;
      if (count >= wanted_ && count <= most) return INT32_MAX;
    }
    return wanted_ - count_above(state.bar);
  }

  const int wanted_;
  Rank* const ranks_;
  int* const blocks_;
  int64_t* const best_;
};

template <class T>
class Chooser {
  using Real = Compute<T>;
  using Rank = SortKey<Real>;
  using Products = RowProducts<T>;

 public:
  struct Shared {
    Reach reaches[kQueries];
    typename Sieve<Rank>::State states[kQueries];
  };

  /// The last queries have the most to score, so they go first.
  __device__ Chooser(const AttentionProblem& problem, const Choosing& work, Shared& shared, int64_t task)
      : p_(problem), work_(work), shared_(shared) {
    unit_ = take_digit(task, p_.head_count / work.heads);
    head_ = p_.head(unit_ * work.heads);
    top_ = static_cast<int>((ceil_div(p_.q.rows, kQueries) - 1 - task) * kQueries);
    rows_ = static_cast<int>(min(p_.q.rows - top_, int64_t{kQueries}));
  }

  __device__ void run() {
    Reach own{};
    if (const int row = threadIdx.x % kQueries; row < rows_) {
      const int64_t matrix = p_.pattern_matrix(head_.flat);
      own = work_.reach(matrix, top_ + row);
      if (threadIdx.x < kQueries) {
        shared_.reaches[row] = own, shared_.states[row] = {sort_key(-kInfinity<Real>, false), 0};
        if (!work_.is_in_a_document(matrix, top_ + row))
          *work_.report = {.index = top_ + row, .op = "top_blocks", .fault = BlockChoice::kNotDocuments};
      }
    }
    const bool competes = work_.wanted > 0 && own.blocks - work_.last > work_.first;
    const int begin = __reduce_min_sync(kWholeWarp, competes ? own.summary : INT32_MAX),
              end = __reduce_max_sync(kWholeWarp, competes ? own.summary + (own.blocks - work_.last) * work_.strides : 0);
    __syncthreads();
    const int warp = threadIdx.x / kWarp;
    for (int64_t left = begin / Products::kColumns * Products::kColumns; left < end; left += kStep) {
      if (const int64_t first = left + warp * Products::kColumns; first < min(int64_t{end}, p_.k.rows))
        score(static_cast<int>(first));
      __syncthreads();
      for (int row = warp; row < rows_; row += kWarps) sift(row, static_cast<int>(left));
      __syncthreads();
    }
    for (int row = warp; row < rows_; row += kWarps) {
      int64_t* list = work_.lists + list_of(row) * work_.count;
      const int unscored = work_.first + work_.last, lane = threadIdx.x % kWarp;
      for (int slot = lane; slot < unscored; slot += kWarp) list[slot] = work_.unscored(shared_.reaches[row], slot);
      for (int64_t slot = unscored + shared_.states[row].kept + lane; slot < work_.count; slot += kWarp) list[slot] = -1;
    }
  }

 private:
  __device__ int64_t list_of(int row) const { return unit_ * p_.q.rows + top_ + row; }

  __device__ Real& score_at(int row, int summary) const {
    extern __shared__ uint4 scores[];
    return reinterpret_cast<Real*>(scores)[row * (work_.ring + kRowPadding) + (summary & (work_.ring - 1))];
  }

  __device__ void score(int left) const {
    const int last_summary = static_cast<int>(p_.k.rows) - 1;
    const auto query_of = [&](int row) { return top_ + min(row, rows_ - 1); };
    Real totals[Products::kColumns / 2] = {};
    for (int fold = 0; fold < work_.heads; ++fold) {
      const Head head{head_.flat + fold, head_.batch, head_.query + fold, head_.key};
      Products products([&](int row) { return p_.q.row<T>(head, query_of(row)); },
                        [&](int column) { return p_.k.row<T>(head_, min(left + column, last_summary)); },
                        static_cast<int>(p_.q.width));
      products.for_each([&](Real product, int half, int offset, int i) {
        if (may_use(kUsesScore)) {
          const int row = Products::row(half), summary = left + Products::first_column() + offset;
          const LinkedPair at = linked_pair(head, query_of(row), min(summary, last_summary), needs(row, summary), false);
          product = own_score(p_, at, product);
        }
        totals[i] += product;
      });
    }
#pragma unroll
    for (int i = 0; i < Products::kColumns / 2; i += 2) {
      store_pack(&score_at(Products::row(i / 2 % 2), left + Products::first_column() + i / 4 * 8),
                 Pack<Real, 2>{totals[i], totals[i + 1]});
    }
  }

  __device__ bool needs(int row, int summary) const {
    const Reach& reach = shared_.reaches[row];
    return row < rows_ && summary >= reach.summary && summary - reach.summary < reach.summaries;
  }

  /// It takes the blocks whose last summary is in this step.
  __device__ void sift(int row, int left) const {
    const Reach reach = shared_.reaches[row];
    const auto blocks_before = [&](int summary) { return work_.is_pooled ? summary / work_.strides : summary; };
    const int competing = reach.blocks - work_.last, begin = max(blocks_before(left - reach.summary), work_.first),
              end = min(blocks_before(left - reach.summary + kStep), competing);
    if (begin >= end) return;
    Rank ranks[kPerLaneInStep];
#pragma unroll
    for (int i = 0; i < kPerLaneInStep; ++i) {
      const int block = begin + i * kWarp + threadIdx.x % kWarp;
      const auto own = [&](int summary) { return score_at(row, summary); };
      ranks[i] = 0;
      if (block < end)
        ranks[i] = sort_key(work_.is_pooled ? work_.pooled(reach, block, own) : own(reach.summary + block), false);
    }
    Sieve<Rank> sieve(work_, list_of(row), shared_.states[row]);
    sieve.sift(ranks, reach.block + begin, end - begin, end == competing);
    __syncwarp();
    if (threadIdx.x % kWarp == 0) shared_.states[row] = sieve.state;
  }

  const AttentionProblem& p_;
  const Choosing& work_;
  Shared& shared_;
  Head head_;
  int64_t unit_;
  int top_, rows_;
};

__host__ __device__ inline int64_t task_count(const AttentionProblem& p, const Choosing& work) {
  return p.head_count / work.heads * ceil_div(p.q.rows, kQueries);
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, 4)
    choice_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ Choosing work) {
  __shared__ typename Chooser<T>::Shared shared;
  for (int64_t task = blockIdx.x; task < task_count(p, work); task += gridDim.x, __syncthreads())
    Chooser<T>(p, work, shared, task).run();
}

void choose(const AttentionProblem& p, const BlockChoice& choice) {
  with_float_type(p.dtype, [&]<class T>() {
    PlanMemory memory;
    const Shape kept(p.head_count / choice.heads, p.q.rows, 2 * int64_t{choice.wanted});
    const Choosing work{choice, memory.allocate<SortKey<Compute<T>>>(kept), memory.allocate<int>(kept),
                        static_cast<int>(std::bit_ceil<unsigned>(kStep + choice.terms() - 1)), bad_index_report()};
    const int bytes = kQueries * (work.ring + kRowPadding) * sizeof(Compute<T>);
    launch_attention(choice_kernel<T>, Grid(task_count(p, work), kWarps * kWarp, bytes), {}, p, work);
  });
}

}  // namespace choice

const ChoiceKernels ChoiceKernels::cuda{choice::choose};

}  // namespace lacuna::detail
