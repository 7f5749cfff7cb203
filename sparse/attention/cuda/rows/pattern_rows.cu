// Launches the row kernel on a pattern.

#include <vector>

#include "lacuna/sparse/attention/cuda/rows/row_kernel.cuh"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class T, Pass kPass>
auto* kernel_for(const Route& route, const Lanes& team) {
  using enum Variant;
  if constexpr (sizeof(T) < 8) {
    if (slots_for(route, team) == kBusySlots) return lines_kernel<T, kPass, general, kBusySlots>;
    if (route.narrow_rows)
      return route.plain_rows ? lines_kernel<T, kPass, plain, kNarrowSlots>
                              : lines_kernel<T, kPass, general, kNarrowSlots>;
  }
  if (route.sliced_rows) return lines_kernel<T, kPass, sliced, kInFlight>;
  return route.plain_rows ? lines_kernel<T, kPass, plain, kInFlight> : lines_kernel<T, kPass, general, kInFlight>;
}

template <Pass kPass>
void run_pass(const AttentionProblem& p, const RowLists& lists, int64_t first_head, int64_t heads, void* records) {
  Split split = split_of(p, kPass == Pass::columns ? p.k.rows : p.q.rows, first_head, heads, records);
  split.lists = lists;
  const Heads results[2] = {kPass == Pass::forward ? p.out : kPass == Pass::columns ? p.k_grad : p.q_grad, p.v_grad};
  const int merged = lists.piece_count == 0 ? 0 : kPass == Pass::columns ? 2 : 1;
  const DType real = compute_dtype(p.dtype);
  std::vector<Buffer> memory;
  const auto allocate = [&](int64_t width) {
    return memory.emplace_back(Shape(heads, lists.piece_count, width), real, device()).data_ptr();
  };
  for (int which = 0; which < merged; ++which) split.partials[which] = allocate(results[which].width);
  if (merged > 0 && kPass == Pass::forward) split.statistics = allocate(2);

  Grid grid = split.team.grid(split.tasks());
  grid.layers = static_cast<unsigned>(heads / split.together);
  with_float_type(p.dtype, [&]<class T>() {
    launch_attention(kernel_for<T, kPass>(p.route, split.team), grid, link_options(p, kPass, split.team), p, split);
  });
  for (int which = 0; which < merged; ++which)
    MergeKernels::cuda.merge(p, {split.partials[which], real, split.statistics, first_head, heads, 0, lists},
                             results[which]);
}

void row_forward(const AttentionProblem& problem, const RowLists& rows) {
  run_pass<Pass::forward>(problem, rows, 0, problem.head_count, nullptr);
}

void row_backward(const AttentionProblem& problem, const RowLists& rows, const RowLists& columns) {
  const Buffer records({problem.head_count, problem.q.rows, 4}, compute_dtype(problem.dtype), device());
  run_pass<Pass::rows>(problem, rows, 0, problem.head_count, records.data_ptr());
  // To be repeatable, each element of a bias gradient must have one writer at a time.
  RowLists lists = columns;
  if (is_deterministic() && problem.queries_share_a_gradient()) {
    lists.piece_length = INT64_MAX;
    lists.piece_count = 0;
  }
  const int64_t together = std::min(problem.heads_at_once, problem.head_count);
  for (int64_t head = 0; head < problem.head_count; head += together)
    run_pass<Pass::columns>(problem, lists, head, std::min(together, problem.head_count - head), records.data_ptr());
}

}  // namespace

const RowAttentionKernels RowAttentionKernels::cuda{row_forward, row_backward};

}  // namespace lacuna::detail
