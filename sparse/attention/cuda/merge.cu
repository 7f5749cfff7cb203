#include "lacuna/sparse/attention/kernels/merge.h"
#include "lacuna/sparse/products/cuda/lanes.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

constexpr int kPack = 8;

/// A team takes one pack of one row, and its lanes share out the parts, always in the same way.
template <class T, class Part, class Real = Compute<T>>
__global__ void merge_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ Parts parts,
                             const __grid_constant__ Heads out, Lanes team, int64_t tasks) {
  team.for_tasks(tasks, [&](int64_t task) {
    const int64_t column = take_digit(task, out.width / kPack) * kPack;
    const MergedRow<Real> merged(p, parts, out, task);
    if (merged.count == 0) return;
    const bool weighs = parts.statistics != nullptr;
    Real top = -kInfinity<Real>, total = 0, factor = 1;
#pragma unroll 4
    for (int64_t part = team.lane(); weighs && part < merged.count; part += team.size)
      top = fmax(top, merged.top(part));
    top = team.combine(top, Larger());
    Pack<Real, kPack> sums{};
#pragma unroll 4
    for (int64_t part = team.lane(); part < merged.count; part += team.size) {
      const auto values =
          load_pack<kPack>(static_cast<const Part*>(parts.values) + merged.place(part) * out.width + column);
      const Real share = weighs ? merged.total(part, top) : 1;
      total += share;
      for (int i = 0; i < kPack; ++i) sums[i] += share * values[i];
    }
    if (weighs) {
      Statistics<Real> saved;
      factor = finish_row(p.rule, merged.head, false, top, team.combine(total, Plus()), saved);
      if (column == 0 && team.lane() == 0) p.statistics_of<Real>(merged.head)[merged.row] = saved;
    }
    for (Real& sum : sums.values) sum = team.combine(sum, Plus()) * factor;
    if (team.lane() == 0) store_pack(out.row<T>(merged.head, merged.row) + column, sums);
  });
}

void merge_parts(const AttentionProblem& p, const Parts& parts, const Heads& out) {
  constexpr int64_t kPartsPerLane = 4;
  const Lanes team(
      ceil_div(parts.count > 0 ? parts.count : ceil_div(parts.lists.piece_count, out.rows), kPartsPerLane));
  const int64_t tasks = MergedRow<float>::tasks(parts, out) * (out.width / kPack);
  with_float_type(p.dtype, [&]<class T>() {
    launch(parts.dtype == p.dtype ? merge_kernel<T, T> : merge_kernel<T, Compute<T>>, team.grid(tasks), p, parts, out,
           team, tasks);
  });
}

}  // namespace

const MergeKernels MergeKernels::cuda{merge_parts};

}  // namespace lacuna::detail
