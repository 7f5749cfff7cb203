// Launches the passes of the tile kernels. Backward takes two, so that no gradient of q, k or v needs atomics.

#include "lacuna/sparse/cuda/tile_parts.cuh"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

void run_pass(TilePass pass, const AttentionProblem& p, const TilePlan& plan, int tile, QueryRecord* records) {
  constexpr int64_t kStreamedBytesPerSet = 16 << 20;
  const bool owns_keys = pass == TilePass::keys;
  TileLaunch work =
      owns_keys ? TileLaunch{plan.by_column, {p.k, p.v}, {p.q, p.out_grad}}
                : TileLaunch{pass == TilePass::forward ? plan.forward : plan.by_row, {p.q, p.out_grad}, {p.k, p.v}};
  work.records = records;
  work.padded_queries = round_up(p.q.rows, tile);
  // To be repeatable, each element of a bias gradient must have one writer at a time.
  const int64_t together =
      owns_keys && is_deterministic() && p.heads_share_a_gradient() ? 1 : INT32_MAX / work.lists.bands;
  const int64_t per_set = ceil_div(kStreamedBytesPerSet, 2 * work.streamed[0].rows * (p.q.width + p.v.width));
  for (work.first_head = 0; work.first_head < p.head_count; work.first_head += together) {
    work.heads = static_cast<unsigned>(std::min(together, p.head_count - work.first_head));
    work.heads_per_set = static_cast<unsigned>(std::min<int64_t>(per_set, work.heads));
    (tile == 64 ? launch_tiles64 : tile == 32 ? launch_tiles32 : launch_tiles16)(pass, p, work);
  }
}

void tile_forward(const AttentionProblem& problem, const TilePlan& plan, int tile) {
  run_pass(TilePass::forward, problem, plan, tile, nullptr);
}

void tile_backward(const AttentionProblem& problem, const TilePlan& plan, int tile) {
  const Tensor records = empty({problem.head_count, round_up(problem.q.rows, tile), sizeof(QueryRecord)},
                               {DType::u8, Device::cuda(current_device())});
  for (const TilePass pass : {TilePass::queries, TilePass::keys})
    run_pass(pass, problem, plan, tile, elements<QueryRecord>(records));
}

}  // namespace

const TileAttentionKernels TileAttentionKernels::cuda{tile_forward, tile_backward};

}  // namespace lacuna::detail
