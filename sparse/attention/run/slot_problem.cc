#include "lacuna/sparse/attention/run/slot_problem.h"

#include "lacuna/sparse/attention/kernels/row_moves.h"

namespace lacuna::detail {

SlotProblem::SlotProblem(const AttentionProblem& given, const SlotOrders& orders, Device device, bool is_backward)
    : problem(given), device_(device) {
  if (orders.queries.tokens == nullptr) return;
  AttentionProblem& p = problem;
  p.queries = orders.queries, p.keys = orders.keys;
  p.queries.is_in_place = p.keys.is_in_place = p.route.works_in_place();
  const auto reorder = [&](Heads& array, const SlotOrder& order, bool is_result) {
    if (!p.route.works_in_place()) replace(array, order, is_result ? p.dtype : p.input_dtype(), is_result);
    array.rows = order.slot_count;
  };
  reorder(p.q, p.queries, false), reorder(p.k, p.keys, false), reorder(p.v, p.keys, false);
  reorder(p.out, p.queries, !is_backward);
  if (is_backward) {
    reorder(p.out_grad, p.queries, false), reorder(p.q_grad, p.queries, true);
    reorder(p.k_grad, p.keys, true), reorder(p.v_grad, p.keys, true);
  }

  const auto reordered = [&](const void* data, int64_t count, int64_t width, const SlotOrder& order, DType dtype,
                             bool is_result) {
    Heads array{.batch = count, .heads = 1, .rows = order.token_count, .width = width};
    array.lay_out_densely(const_cast<void*>(data));
    if (data != nullptr) replace(array, order, dtype, is_result);
    return array.data;
  };
  if (!p.route.works_in_place()) {
    p.statistics = reordered(p.statistics, p.head_count, 2, p.queries, DType::f32, !is_backward);
    p.lse_grad = reordered(p.lse_grad, p.head_count, 1, p.queries, DType::f32, false);
    p.deltas = reordered(p.deltas, p.head_count, 1, p.queries, DType::f32, true);
  }
  if (PairTable& mask = p.rule.mask; mask.matrix_stride > 1) {
    const SlotOrder& order = mask.row_stride != 0 ? p.queries : p.keys;
    mask.data = reordered(mask.data, mask.matrix.count(), 1, order, mask.dtype, false);
    mask.matrix_stride = order.slot_count;
  }
}

void SlotProblem::replace(Heads& array, const SlotOrder& order, DType dtype, bool is_result) {
  const Heads by_token = array;
  array.rows = order.slot_count;
  memory_.push_back(empty({array.batch, array.heads, array.rows, array.width}, {dtype, device_}));
  array.lay_out_densely(memory_.back().data_ptr());
  if (is_result)
    results_.push_back({by_token, array, order.slots, dtype});
  else
    kernels<RowMoveKernels>(device_).move(array, by_token, order.tokens, element_size(dtype));
}

void SlotProblem::write_back() const {
  for (const auto& [by_token, by_slot, slots, dtype] : results_)
    kernels<RowMoveKernels>(device_).move(by_token, by_slot, slots, element_size(dtype));
}

}  // namespace lacuna::detail
