#pragma once

#include <algorithm>
#include <numeric>

#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/sparse/attention/route/families.h"
#include "lacuna/sparse/pattern/tile_layout.h"
#include "lacuna/sparse/plan/geometry.h"
#include "lacuna/sparse/plan/plans.h"

namespace lacuna::detail {

/// What the rows of the table ask about a call.
struct Situation {
  const PatternParts& parts() const { return pattern_parts(call.pattern(), inputs); }
  /// Of several grids, the first stands for all.
  const PatternImpl& tiled(const Route& route) const {
    if (route.reordered) return pattern_of_slots(call.pattern().impl(), 0).impl();
    return (route.mixed ? parts().tiled : call.pattern()).impl();
  }
  const PatternImpl& scattered(const Route& route) const {
    return (route.mixed ? parts().scattered : call.pattern()).impl();
  }
  std::size_t grids() const { return grids_of(call.pattern().impl()).size(); }
  const TilePlan& plan(const Route& route) const { return tile_plan(tiled(route), route.tile, device); }
  int64_t multiprocessors() const { return gpu::multiprocessors(device.index()); }

  /// Only the GPU knows a selection's, so that is a guess.
  double tiles_per_matrix(const Route& route) const {
    if (selection == nullptr)
      return static_cast<double>(tile_layout(tiled(route), route.tile).nnz()) /
             static_cast<double>(tiled(route).matrices);
    const int64_t listed = std::min(p.k.rows, selection->given.size(-1) * selection->options.block_size);
    const int64_t keys = selection->is_ranges ? p.k.rows - std::min(p.q.rows, p.k.rows) / 2 : listed;
    return static_cast<double>(ceil_div(p.q.rows, route.tile) * ceil_div(keys, route.tile));
  }

  bool has_columns_within(const PatternImpl& pattern, int64_t length) const {
    struct LongestColumn {
      int64_t length = 0;
    };
    const auto measure = [&] {
      const RowLists& columns = row_lists(pattern, Along::columns, false, device);
      LongestColumn longest;
      for (int64_t line = 0; line < pattern.matrices * pattern.width; ++line)
        longest.length = std::max(longest.length, columns.length(line));
      return longest;
    };
    return pattern.height <= length || pattern.plan<LongestColumn>(device, 0, measure).length <= length;
  }

  /// The heads that share their keys. But for the CPU's tiles of 64, they must also share their lists of a selection.
  int64_t most_folds(const Route& route) const {
    return selection != nullptr && (on_gpu || route.lists_keys()) ? heads_sharing_lists(call, inputs) : group;
  }

  const AttentionCall& call;
  const AttentionInputs& inputs;
  const AttentionProblem& p;

  const ScoreRule& rule = p.rule;
  const SelectionImpl* const selection = call.selection();
  const Device device = inputs.q.device();
  const bool on_gpu = device.is_cuda(), drops = p.dropout.drops_any();
  const AttentionKernel family =
      call.kernel == AttentionKernel::automatic ? cheapest_family(call, inputs) : call.kernel;
  const int64_t width = std::max(p.q.width, p.v.width), group = p.q.heads / p.k.heads;
  const bool has_full_bias = rule.bias.row_stride != 0 && rule.bias.column_stride != 0;
  const bool tells_heads_apart = rule.alibi_slopes.defined() || rule.relative_bias.defined() || rule.has_function;
  /// Whether a launch can count the blocks of all the heads.
  const bool has_few_bands = p.head_count * ceil_div(std::max(p.q.rows, p.k.rows), 64) <= INT32_MAX;
};

}  // namespace lacuna::detail
