// Launches the passes of the tile kernels that the route names.

#include "lacuna/sparse/attention/cuda/tiles/before_passes.h"
#include "lacuna/sparse/attention/cuda/tiles/query_records.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// Fills in all but the heads. `memory` keeps what it makes.
TileLaunch prepared(TilePass pass, const AttentionProblem& p, TileLaunch work, std::vector<Buffer>& memory) {
  work.padded_queries = round_up(p.q.rows, p.route.tile);
  // The shared kernels leave the pass over the keys to these if a bias by key is learned.
  work.variant = p.route.shared_bias ? Variant::staged : p.route.tile_variant();
  work.dropout_scale = static_cast<float>(p.dropout.scale);
  work.rounds_to_tf32 = p.rounds_to_tf32;
  work.splits = owns_keys(pass) ? 1 : p.route.splits;
  work.folds = owns_keys(pass) ? p.route.folds : 1;
  work.own_order = owns_keys(pass) ? p.keys : p.queries, work.streamed_order = owns_keys(pass) ? p.queries : p.keys;
  work.goes_backwards = pass == TilePass::keys || (pass == TilePass::forward && p.continues);
  if (p.rule.mask.defined()) work.lists = masked_lists(p, work.lists, owns_keys(pass), memory);
  if (work.variant == Variant::staged) {
    work.staged = room_for_biases(p, owns_keys(pass), owns_keys(pass) ? p.rule.bias.copies : 0, memory);
    stage_biases(p, work.staged);
  }
  return work;
}

void run_pass(TilePass pass, const AttentionProblem& p, const TileLaunch& given) {
  const int tile = p.route.tile;
  std::vector<Buffer> memory;
  TileLaunch work = prepared(pass, p, given, memory);

  // The streamed matrices share the cache with the own ones, the results, and the end of the set before.
  constexpr int64_t kBytesPerSet = 2 << 20;
  const int64_t heads = p.head_count / work.folds;
  const int64_t together = std::min(owns_keys(pass) ? p.heads_at_once : heads, INT32_MAX / work.lists.bands);
  const int64_t per_set =
      ceil_div(kBytesPerSet, element_size(p.dtype) * work.streamed[0].rows * (p.q.width + p.v.width));
  // The last set must keep all the multiprocessors busy for as long as its longest band takes.
  const int64_t at_once = multiprocessor_count() * (pass == TilePass::keys_and_queries ? 1 : 4 / work.lists.groups);
  const auto steps_per_head = std::llround(work.lists.mean_band * static_cast<double>(work.lists.bands));
  const int64_t in_last_set = ceil_div(at_once * work.lists.longest_band, std::max<int64_t>(steps_per_head, 1));
  for (work.first_head = 0; work.first_head < heads; work.first_head += together) {
    work.heads = static_cast<unsigned>(std::min(together, heads - work.first_head));
    work.heads_per_set = static_cast<unsigned>(std::min<int64_t>(per_set, work.heads));
    work.last_set =
        static_cast<unsigned>((work.heads - std::clamp<int64_t>(in_last_set, 1, work.heads)) / per_set * per_set);
    if (pass == TilePass::keys_and_queries)
      launch_one_pass(p, work);
    else if (p.dtype == DType::f32)
      launch_tiles_float32(pass, p, work);
    else
      (tile == 64 ? launch_tiles64 : tile == 32 ? launch_tiles32 : launch_tiles16)(pass, p, work);
  }
  if (work.staged.pair_grad != nullptr) unstage_gradient(p, work.staged);
}

void run_windows(const AttentionProblem& p, const TilePlan& plan, bool is_backward) {
  std::vector<Buffer> memory;
  TileLaunch by_row = prepared(TilePass::forward, p, {plan.by_row}, memory);
  const TileLaunch by_column = is_backward ? prepared(TilePass::keys, p, {plan.by_column}, memory) : by_row;
  const int64_t together = INT32_MAX / by_row.lists.bands;
  for (by_row.first_head = 0; by_row.first_head < p.head_count; by_row.first_head += together) {
    by_row.heads = static_cast<unsigned>(std::min(together, p.head_count - by_row.first_head));
    launch_windows(p, by_row, is_backward ? &by_column : nullptr);
  }
}

void tile_forward(const AttentionProblem& p, const TilePlan& plan) {
  if (p.route.windows) return run_windows(p, plan, false);
  if (p.route.shared_bias) return attend_sharing(p);
  run_pass(TilePass::forward, p, {plan.forward, {p.q}, {p.k, p.v}});
}

/// With two passes, no gradient of q, k or v needs atomics.
void tile_backward(const AttentionProblem& problem, const TilePlan& plan) {
  if (problem.route.windows) return run_windows(problem, plan, true);
  AttentionProblem p = problem;
  if (p.route.one_pass)
    return run_pass(TilePass::keys_and_queries, p, {plan.by_column_pairs, {p.k, p.v}, {p.q, p.out_grad}});
  const Buffer memory({p.head_count, round_up(p.q.rows, p.route.tile) / kStripRows, sizeof(RecordStrip)}, DType::u8,
                      device());
  auto* records = elements<RecordStrip>(memory);
  Buffer parts;
  if (p.route.splits > 1) {
    parts = Buffer({p.route.splits, p.head_count, p.q.rows, p.q.width}, p.dtype, device());
    p.q_grad.lay_out_densely(parts.data_ptr());
  }
  if (p.route.shared_bias) {
    differentiate_sharing(p, records);
    if (!p.rule.key_bias.is_learned) return;
    p.rule.bias.grad = nullptr;  // That has found it.
  } else {
    run_pass(TilePass::queries, p, {plan.by_row, {p.q, p.out_grad}, {p.k, p.v}, records});
  }
  if (parts.defined())
    MergeKernels::cuda.merge(p, {parts.data_ptr(), p.dtype, nullptr, 0, p.head_count, p.route.splits}, problem.q_grad);
  run_pass(TilePass::keys, p, {plan.by_column, {p.k, p.v}, {p.q, p.out_grad}, records});
}

constexpr bool kIsCompilerTried = __CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ == 0 && __CUDACC_VER_BUILD__ == 88;

}  // namespace

const TileAttentionKernels TileAttentionKernels::cuda{tile_forward, tile_backward, kIsCompilerTried};

}  // namespace lacuna::detail
