// Launches the passes of the tile kernels. Backward takes two, so that no gradient of q, k or v needs atomics, except
// where one is faster.

#include "lacuna/sparse/attention/cuda/tile_parts.cuh"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

class Passes {
 public:
  Passes(const AttentionProblem& problem, const TilePlan& plan, int tile) : p_(problem), plan_(plan), tile_(tile) {}

  void forward() { run(TilePass::forward, {plan_.forward, {p_.q}, {p_.k, p_.v}}); }

  void backward() {
    records_ = empty({p_.head_count, round_up(p_.q.rows, tile_), sizeof(QueryRecord)},
                     {DType::u8, Device::cuda(current_device())});
    if (suits_one_pass())
      return run(TilePass::keys_and_queries, {plan_.by_column_pairs, {p_.k, p_.v}, {p_.q, p_.out_grad}});
    run(TilePass::queries, {plan_.by_row, {p_.q, p_.out_grad}, {p_.k, p_.v}});
    if (p_.sharing > 0) p_.bias.grad = nullptr;  // That pass has found it.
    run(TilePass::keys, {plan_.by_column, {p_.k, p_.v}, {p_.q, p_.out_grad}});
  }

 private:
  /// Its blocks each fill a multiprocessor, so nothing hides the start and the end of a short one.
  bool suits_one_pass() const {
    constexpr double kLeastMeanSteps = 6;
    const TileLists& lists = plan_.by_column_pairs;
    return lists.groups == 2 && !p_.has_extras() && !is_deterministic() && std::max(p_.q.width, p_.v.width) > 32 &&
           plan_.tiles_per_matrix >= kLeastMeanSteps * 2 * lists.bands &&
           p_.head_count * std::max(lists.bands, plan_.by_row.bands) <= INT32_MAX;
  }

  void run(TilePass pass, TileLaunch work) {
    // In one pass, the sums of q's gradient must fit the cache too.
    const int64_t bytes_per_set = (pass == TilePass::keys_and_queries ? 4 : 16) << 20;
    work.records = elements<QueryRecord>(records_);
    work.padded_queries = round_up(p_.q.rows, tile_);

    std::vector<Tensor> memory;
    if (p_.sharing > 0 || (tile_ == 64 && suits_staging(p_, plan_)))
      work.staged = stage_biases(p_, owns_keys(pass), memory);
    if (p_.sharing > 0 && !(owns_keys(pass) && p_.key_bias.grad != nullptr)) return launch_shared_bias(pass, p_, work);
    const int64_t together = std::min(owns_keys(pass) ? p_.heads_at_once : p_.head_count, INT32_MAX / work.lists.bands);
    const int64_t per_set = ceil_div(bytes_per_set, 2 * work.streamed[0].rows * (p_.q.width + p_.v.width));
    for (work.first_head = 0; work.first_head < p_.head_count; work.first_head += together) {
      work.heads = static_cast<unsigned>(std::min(together, p_.head_count - work.first_head));
      work.heads_per_set = static_cast<unsigned>(std::min<int64_t>(per_set, work.heads));
      if (pass == TilePass::keys_and_queries)
        launch_one_pass(p_, work);
      else
        (tile_ == 64 ? launch_tiles64 : tile_ == 32 ? launch_tiles32 : launch_tiles16)(pass, p_, work);
    }
    if (work.staged.pair_grad != nullptr) unstage_gradient(p_, work.staged);
  }

  AttentionProblem p_;
  const TilePlan& plan_;
  const int tile_;
  Tensor records_;
};

void tile_forward(const AttentionProblem& problem, const TilePlan& plan, int tile) {
  Passes(problem, plan, tile).forward();
}
void tile_backward(const AttentionProblem& problem, const TilePlan& plan, int tile) {
  Passes(problem, plan, tile).backward();
}

}  // namespace

const TileAttentionKernels TileAttentionKernels::cuda{tile_forward, tile_backward};

}  // namespace lacuna::detail
