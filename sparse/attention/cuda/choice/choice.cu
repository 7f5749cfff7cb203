// Scores blocks of keys and keeps each query's best, in one kernel.
//
// A block of threads takes 16 queries through their summaries, 256 at a time. Its warps score those together, and then
// each keeps the best for four of the queries.

#include "lacuna/sparse/attention/cuda/choice/row_products.cuh"
#include "lacuna/sparse/attention/cuda/choice/sieve.cuh"
#include "lacuna/sparse/attention/cuda/linked.cuh"
#include "lacuna/sparse/attention/kernels/choice.h"
#include "lacuna/sparse/plan/cuda/block_lists.cuh"

namespace lacuna::detail {
namespace choice {  // The linker needs the kernels' names.

using namespace cuda;
using Reach = BlockChoice::Reach;

constexpr int kQueries = 16, kWarps = 4, kStep = BlockChoice::kPanel * kWarps, kBlocksPerMultiprocessor = 4;
constexpr int kTeam = kWarps * kWarp / kQueries;
constexpr int kRowPadding = 8;  // Keeps the stores of a warp's products in different banks.

struct Choosing : BlockChoice {
  void* candidates;  ///< For each of the grid's sieves.
  int ring;          ///< The last so many summaries' scores are at hand. It is a power of two.
  int64_t units, bands;
  BadIndex* report;
  BadIndex not_documents;
};

/// It keeps short lists of that length, or for 0 uses sieves.
template <class T, int kShort>
class Chooser {
  using Real = Compute<T>;
  using Products = RowProducts<T>;
  static_assert(kStep == Sieve<Real>::kBatch);

 public:
  struct Shared {
    Reach reaches[kQueries];
    typename Sieve<Real>::State states[kQueries];
  };

  /// The last queries have the most to score, so they go first.
  __device__ Chooser(const AttentionProblem& problem, const Choosing& work, Shared& shared, int64_t task)
      : p_(problem), work_(work), shared_(shared) {
    const int64_t unit = take_digit(task, work.units);
    head_.batch = head_.flat = unit * work.heads;
    head_.key = head_.query = take_digit(head_.batch, p_.q.heads);
    take_digit(head_.key, work.group);
    top_ = static_cast<int>(work.bands - 1 - task) * kQueries;
    rows_ = min(static_cast<int>(p_.q.rows) - top_, kQueries);
    lists_ = work.lists + (unit * p_.q.rows + top_) * work.count;
  }

  __device__ void run() {
    for (int fold = threadIdx.x % kTeam, row = threadIdx.x / kTeam; fold < work_.heads && row < rows_; fold += kTeam)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(p_.q.row<T>(head_, top_ + row) + fold * p_.q.head_stride));
    if (threadIdx.x < kQueries) find_reach(threadIdx.x);
    __syncthreads();
    const Reach own = shared_.reaches[threadIdx.x % kQueries];
    const bool competes = work_.wanted > 0 && own.blocks - work_.last > work_.first;
    origin_ = __reduce_min_sync(kWholeWarp, competes ? own.summary : INT32_MAX) & -BlockChoice::kPanel;
    const int end =
        __reduce_max_sync(kWholeWarp, competes ? own.summary + (own.blocks - work_.last) * work_.strides : 0);
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0), row = threadIdx.x / kTeam,
              lane = threadIdx.x % kTeam;
    ShortList<Real, std::max(kShort, 1), kTeam> best;
    for (int done = 0; done < end - origin_; done += kStep) {
      if (const int first = done + warp * BlockChoice::kPanel; first < min(end, work_.summaries) - origin_)
        score(origin_ + first);
      __syncthreads();
      if constexpr (kShort > 0) {
        with_blocks(row, origin_ + done, [&](int first, int count, bool /*is_last*/, const auto& score_of) {
#pragma unroll 1
          for (int i = lane; i < count; i += kTeam) best.offer(score_of(i), first + i);
        });
      } else {
#pragma unroll 1
        for (int each = warp; each < rows_; each += kWarps) sift(each, origin_ + done);
      }
      __syncthreads();
    }
    int64_t* list = lists_ + row * work_.count;
    const int unscored = work_.first + work_.last, kept = kShort > 0 ? work_.wanted : shared_.states[row].kept;
#pragma unroll 1
    for (int slot = 0; kShort > 0 && slot < kept; ++slot) {
      if (const int block = best.take_best(); lane == 0 && row < rows_) list[unscored + slot] = block;
    }
    if (row >= rows_) return;
#pragma unroll 1
    for (int slot = lane; slot < unscored; slot += kTeam) list[slot] = work_.unscored(shared_.reaches[row], slot);
#pragma unroll 1
    for (int64_t slot = unscored + kept + lane; slot < work_.count; slot += kTeam) list[slot] = -1;
  }

 private:
  __device__ void find_reach(int row) const {
    shared_.reaches[row] = {}, shared_.states[row] = {};
    if (row >= rows_) return;
    const int64_t matrix = p_.pattern_matrix(head_.flat);
    shared_.reaches[row] = work_.reach(matrix, top_ + row);
    if (work_.is_in_a_document(matrix, top_ + row)) return;
    *work_.report = work_.not_documents;
    work_.report->index = top_ + row;
  }

  __device__ Real& score_at(int row, int summary) const {
    extern __shared__ uint4 scores[];
    return reinterpret_cast<Real*>(scores)[row * (work_.ring + kRowPadding) + ((summary - origin_) & (work_.ring - 1))];
  }

  __device__ void score(int left) const {
    const int width = static_cast<int>(p_.q.width),
              queries[2] = {top_ + min(Products::row(0), rows_ - 1), top_ + min(Products::row(1), rows_ - 1)};
    const T* rows[2] = {p_.q.row<T>(head_, queries[0]), p_.q.row<T>(head_, queries[1])};
    const T* panel = work_.panel<T>(head_, left);
    Real totals[Products::kColumns / 2] = {};
    Head head = head_;
#pragma unroll 1
    for (int fold = 0; fold < work_.heads; ++fold, ++head.query) {
      Products products(rows, panel, width);
      products.for_each([&](Real product, int half, int offset, int i) {
        const int summary = left + Products::first_column() + offset;
        const LinkedPair at = linked_pair(head, queries[half], min(summary, work_.summaries - 1),
                                          needs(Products::row(half), summary), false);
        totals[i] += may_use(kUsesScore) ? own_score(p_, at, product) : product;
      });
      for (const T*& row : rows) row += p_.q.head_stride;
    }
    Real* to[2] = {&score_at(Products::row(0), left), &score_at(Products::row(1), left)};
#pragma unroll
    for (int i = 0; i < Products::kColumns / 2; i += 2)
      store_pack(to[i / 2 % 2] + Products::first_column() + i / 4 * 8, Pack<Real, 2>{totals[i], totals[i + 1]});
  }

  __device__ bool needs(int row, int summary) const {
    const Reach& reach = shared_.reaches[row];
    return summary >= reach.summary && summary - reach.summary < reach.summaries;
  }

  /// For the query's blocks whose last summary is in this step, if there are any, it calls
  /// body(the first, their number, whether they are its last, the score of each).
  template <class Body>
  __device__ void with_blocks(int row, int left, const Body& body) const {
    const Reach reach = shared_.reaches[row];
    int begin = left - reach.summary, end = begin + kStep;
    if (work_.is_pooled) begin /= work_.strides, end /= work_.strides;
    const int competing = reach.blocks - work_.last;
    begin = max(begin, work_.first), end = min(end, competing);
    if (begin >= end) return;
    const auto with = [&](const auto& score_of) { body(reach.block + begin, end - begin, end == competing, score_of); };
    if (work_.is_pooled)
      with([&](int i) { return work_.pooled(reach, begin + i, [&](int summary) { return score_at(row, summary); }); });
    else
      with([scores = &score_at(row, reach.summary + begin)](int i) { return scores[i]; });
  }

  __device__ void sift(int row, int left) const {
    Sieve<Real> sieve(work_.candidates, blockIdx.x * kQueries + row, work_.wanted, shared_.states[row]);
    bool is_finished = false;
    with_blocks(row, left, [&](int first, int count, bool is_last, const auto& score_of) {
      const int lane = threadIdx.x % kWarp;
      Real scores[kStep / kWarp];
#pragma unroll
      for (int i = 0; i < kStep / kWarp; ++i)
        scores[i] = i * kWarp + lane < count ? score_of(i * kWarp + lane) : -kInfinity<Real>;
#pragma unroll
      for (int i = 0; i < kStep / kWarp; ++i) sieve.offer(scores[i], first + i * kWarp + lane);
      is_finished = is_last;
    });
    sieve.sift(is_finished);
    if (is_finished) sieve.write(lists_ + row * work_.count + work_.first + work_.last);
    __syncwarp();
    if (threadIdx.x % kWarp == 0) shared_.states[row] = sieve.state;
  }

  const AttentionProblem& p_;
  const Choosing& work_;
  Shared& shared_;
  Head head_;
  int64_t* lists_;
  int top_, rows_, origin_;
};

/// Tasks get shorter, so the blocks take their turns back and forth.
template <class T, int kShort>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocksPerMultiprocessor)
    choice_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ Choosing work) {
  __shared__ typename Chooser<T, kShort>::Shared shared;
  unsigned turn = blockIdx.x;
  for (int64_t first = 0; first + turn < work.units * work.bands; first += gridDim.x, turn = gridDim.x - 1 - turn) {
    Chooser<T, kShort>(p, work, shared, first + turn).run();
    __syncthreads();
  }
}

void choose(const AttentionProblem& p, const BlockChoice& choice) {
  with_float_type(p.dtype, [&]<class T>() {
    using Real = Compute<T>;
    const int64_t units = p.head_count / choice.heads, bands = ceil_div(p.q.rows, kQueries);
    const int ring = static_cast<int>(std::bit_ceil<unsigned>(kStep + choice.terms() - 1));
    const Grid grid(std::min<int64_t>(units * bands, kBlocksPerMultiprocessor * multiprocessor_count()), kWarps * kWarp,
                    kQueries * (ring + kRowPadding) * sizeof(Real));
    PlanMemory memory;
    void* candidates = memory.allocate<typename Sieve<Real>::Candidate>(
        {grid.blocks, kQueries, choice.wanted > 16 ? Sieve<Real>::room_for(choice.wanted) : 0});
    launch_attention(choice.wanted <= 8    ? choice_kernel<T, 8>
                     : choice.wanted <= 16 ? choice_kernel<T, 16>
                                           : choice_kernel<T, 0>,
                     grid, {}, p,
                     {choice,
                      candidates,
                      ring,
                      units,
                      bands,
                      bad_index_report(),
                      {.op = "top_blocks", .fault = BlockChoice::kNotDocuments}});
  });
}

}  // namespace choice

const ChoiceKernels ChoiceKernels::cuda{choice::choose};

}  // namespace lacuna::detail
