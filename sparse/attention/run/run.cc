#include "lacuna/sparse/attention/run/run.h"

#include "lacuna/engine/modes.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/activations.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/where.h"
#include "lacuna/sparse/attention/kernels/repair.h"
#include "lacuna/sparse/attention/kernels/selections.h"
#include "lacuna/sparse/attention/route/families.h"
#include "lacuna/sparse/attention/route/table.h"
#include "lacuna/sparse/attention/run/arrangement.h"
#include "lacuna/sparse/attention/run/function_tables.h"
#include "lacuna/sparse/attention/run/slot_problem.h"
#include "lacuna/sparse/attention/run/table_gradients.h"
#include "lacuna/sparse/plan/plans.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

/// The entries of a pattern that one kernel takes.
struct Part {
  const PatternImpl& pattern;
  bool is_tiled;
  SlotOrders orders = {};
};

/// One pass of a call. A selection has no parts.
struct Pass {
  Pass(const AttentionCall& of, const AttentionInputs& inputs, const Route& route, bool backward)
      : call(of), device(inputs.q.device()), is_backward(backward) {
    if (call.selection() != nullptr) return;
    const PatternImpl& whole = call.pattern().impl();
    if (route.mixed) {
      const PatternParts& shares = pattern_parts(call.pattern(), inputs);
      parts.push_back({shares.tiled.impl(), true}), parts.push_back({shares.scattered.impl(), false});
    } else if (route.has_slots()) {
      const Packing packing = route.windows ? Packing::rooms : Packing::boxes;
      for (int i = 0; i < part_count(whole); ++i)
        parts.push_back({pattern_of_slots(whole, i, packing).impl(), true, slot_orders(whole, i, packing, device)});
    } else {
      parts.push_back({whole, route.tile > 0});
    }
  }

  Selected selected(const AttentionProblem& p) const {
    return call.selection()->selected(p.q.rows, p.k.rows, call.numbers.query_offset);
  }

  const TilePlan& plan(const Part& part, const Route& route) const {
    if (route.windows) return strip_plan(part.pattern, device);
    if (device.is_cuda() && call.is_forward_only) return forward_tile_plan(part.pattern, route.tile, device);
    return tile_plan(part.pattern, route.tile, device, is_backward ? route.folds : 1);
  }

  void run_tiles(const AttentionProblem& p, const Part& part) const {
    const SlotProblem in_slots(p, part.orders, device, is_backward);
    const TileAttentionKernels& tiles = kernels<TileAttentionKernels>(device);
    (is_backward ? tiles.backward : tiles.forward)(in_slots.problem, plan(part, p.route));
    in_slots.write_back();
    if (p.route.mixed) repair_on_a_gpu(p);
  }

  /// It mends the whole result, or on a mixed route the tiles' part of it.
  void repair_on_a_gpu(const AttentionProblem& p) const {
    if (p.alarm == nullptr || device.is_cpu()) return;
    RepairedPairs pairs{parts.empty() ? selected(p) : Selected()};
    for (const Part& part : parts) {
      if (!part.is_tiled) continue;
      const TilePlan& lists = plan(part, p.route);
      pairs.grids[pairs.grid_count++] = {lists.forward, lists.by_column, part.orders};
    }
    RepairKernels::cuda.repair(p, pairs, is_backward);
  }

  const AttentionCall& call;
  const Device device;
  const bool is_backward;
  std::vector<Part> parts;
};

/// For packed heads: so many copies of a matrix, one below the other.
const Pattern& repeated_rows(const PatternImpl& pattern, int64_t copies) {
  struct RepeatedRows {
    Pattern pattern;
  };
  const auto build = [&] {
    const RunRows& own = pattern.runs();
    return RepeatedRows{pattern_by_rows({copies * pattern.height, pattern.width},
                                        [&](RunRows& runs, int64_t row) { runs.add(own[row % pattern.height]); })};
  };
  return pattern.plan<RepeatedRows>(Device::cpu(), static_cast<int>(copies), build).pattern;
}

const RowAttentionKernels& row_kernels(const Route& route, Device device) {
  return route.narrow_rows && device.is_cpu() ? RowAttentionKernels::narrow_on_cpu
                                              : kernels<RowAttentionKernels>(device);
}

const SelectionKernels& selection_kernels(const Route& route, Device device) {
  return route.lists_keys() && device.is_cpu() ? SelectionKernels::listed_on_cpu : kernels<SelectionKernels>(device);
}

bool has_no_pairs(const AttentionCall& call, const Tensor& k) {
  return call.selection() != nullptr ? k.size(-2) == 0 || call.selection()->given.numel() == 0
                                     : call.pattern().nnz() == 0;
}

/// Gives the problem an alarm if its tiles may hold pairs that are hidden.
class Alarm {
 public:
  Alarm(AttentionProblem& p, const AttentionCall& call, Device device) {
    const bool has_every_pair = call.selection() == nullptr && !p.rule.mask.defined() &&
                                call.pattern().nnz() / p.k.rows == call.pattern().impl().row_count();
    if (p.route.tile == 0 || p.route.lists_keys() || has_every_pair) return;
    if (device.is_cuda()) on_gpu_ = empty({}, {DType::i64, device});
    p.alarm = device.is_cuda() ? elements<uint64_t>(on_gpu_) : &on_cpu_;
  }

  bool rang_on_the_cpu() const { return on_cpu_ != 0; }

 private:
  Tensor on_gpu_;
  mutable uint64_t on_cpu_ = 0;
};

/// The same call for the CPU's row kernel, whose route is Route().
AttentionCall on_a_pattern(AttentionCall call, const AttentionInputs& inputs) {
  call.pairs = call.pattern_for(inputs.q, inputs.k);
  return call;
}

void run_forward(AttentionProblem p, const Pass& pass) {
  const Device device = pass.device;
  if (pass.call.selection() != nullptr) return selection_kernels(p.route, device).forward(p, pass.selected(p));
  for (const Part& part : pass.parts) {
    part.is_tiled ? pass.run_tiles(p, part)
                  : row_kernels(p.route, device).forward(p, row_lists(part.pattern, Along::rows, false, device));
    // On to the next part, which leaves the sinks to the first.
    p.rule.sinks = {}, p.continues = p.route.works_in_place();
    if (p.continues) continue;
    p.out.data = static_cast<std::byte*>(p.out.data) + p.out.batch * p.out.batch_stride * element_size(p.dtype);
    p.statistics =
        static_cast<std::byte*>(p.statistics) + 2 * p.head_count * p.q.rows * element_size(compute_dtype(p.dtype));
  }
}

/// Each part finds a softmax of its own, and the whole is their mean, weighted by each part's share of the row's sum.
void run_forward_in_parts(const AttentionProblem& p, const Pass& pass, int64_t count) {
  const Device device = pass.device;
  const int64_t rows = p.q.rows, width = p.v.width;
  const Tensor values = empty({count, p.head_count, rows, width}, {p.dtype, device});
  const Tensor statistics = empty({count, p.head_count, rows, 2}, {compute_dtype(p.dtype), device});
  AttentionProblem first = p;
  first.out.lay_out_densely(values.data_ptr());
  first.statistics = statistics.data_ptr();
  run_forward(first, pass);
  kernels<MergeKernels>(device).merge(p, {values.data_ptr(), p.dtype, statistics.data_ptr(), 0, p.head_count, count},
                                      p.out);
}

/// The gradients of q, k and v. The problem is pointed at them.
AttentionInputs allocate_gradients(Arrangement& arranged, const AttentionInputs& inputs, bool adds_to_keys = false) {
  AttentionProblem& p = arranged.problem;
  // The CPU's kernels take a gradient to have no gaps.
  if (inputs.q.device().is_cuda() && !adds_to_keys && p.k.heads * p.route.folds == p.q.heads &&
      arranged.are_side_by_side())
    return arranged.write_side_by_side();
  const auto allocate = [&](Heads& heads, const Tensor& x, int folds) {
    Shape shape = x.shape();
    if (x.dim() > 2) shape[-3] = p.q.heads / folds;
    Tensor gradient = arranged.write(heads, x, shape, adds_to_keys && &heads != &p.q_grad);
    heads.by_key_head = heads.heads < p.q.heads && heads.heads == p.k.heads;
    return gradient;
  };
  const int folds = p.route.folds;
  return {
      allocate(p.q_grad, inputs.q, 1), allocate(p.k_grad, inputs.k, folds), allocate(p.v_grad, inputs.v, folds), {}};
}

/// Given the whole output and the whole rows' statistics, the gradients of a pattern's parts add up.
AttentionInputs run_backward(Arrangement& arranged, const AttentionInputs& inputs, const Pass& pass) {
  AttentionProblem& p = arranged.problem;
  const Device device = pass.device;
  if (pass.call.selection() != nullptr) {
    AttentionInputs found = allocate_gradients(arranged, inputs, p.route.gathered || p.route.tile == 0);
    selection_kernels(p.route, device).backward(p, pass.selected(p));
    return found;
  }
  AttentionInputs total;
  for (const Part& part : pass.parts) {
    p.continues = p.route.works_in_place() && total.q.defined();
    if (p.continues) {
      pass.run_tiles(p, part);
      continue;
    }
    AttentionInputs found = allocate_gradients(arranged, inputs);
    if (part.is_tiled) {
      pass.run_tiles(p, part);
    } else {
      const bool needs_columns = device.is_cuda() || !p.route.one_pass;
      row_kernels(p.route, device)
          .backward(p, row_lists(part.pattern, Along::rows, false, device),
                    needs_columns ? row_lists(part.pattern, Along::columns, inputs.entry_bias.defined(), device)
                                  : RowLists());
    }
    for (const auto member : {&AttentionInputs::q, &AttentionInputs::k, &AttentionInputs::v}) {
      if ((total.*member).defined() && (found.*member).numel() > 0)
        add_into(found.*member, found.*member, total.*member);
    }
    total = std::move(found);
  }
  return total;
}

/// Adds up the query heads that share each head of `input`.
Tensor summed_over_groups(const Arrangement& arranged, const Tensor& gradient, const Tensor& input) {
  if (gradient.shape() == input.shape()) return arranged.finished(gradient, input.dtype());
  const int64_t samples = leading(input.shape(), 3).numel(), heads = input.size(-3);
  const Tensor groups = reshaped(gradient, {samples, heads, gradient.size(-3) / heads, input.size(-2), input.size(-1)});
  return packed(reshaped(sum(groups, 2), input.shape()), input.dtype());
}

/// Sums values [..., H, M] to a shape [..., H, M, 1] that broadcasts to them.
Tensor summed_like(const Tensor& rows, const Shape& shape) {
  Tensor total = reshaped(rows, concatenated(rows.shape(), 1));
  for (int dim = -2; dim >= -total.dim(); --dim) {
    if (-dim > std::ssize(shape) || shape[dim] == 1) total = sum(total, dim, {.keepdim = true});
  }
  return total;
}

/// A sink is a score with no value, so each row gives it its weight times -delta. A bias that is the same along a row
/// gets the sum of the other scores' gradients, which is the rest of lse's.
void add_row_gradients(AttentionInputs& gradients, const AttentionInputs& wanted, const Tensor& of_sinks,
                       const Tensor& of_rows) {
  const auto finish = [](const Tensor& total, const Tensor& table) {
    return packed(reshaped(total, table.shape()), table.dtype());
  };
  if (wanted.sinks.defined())
    gradients.sinks = finish(summed_like(of_sinks, {wanted.sinks.numel(), 1, 1}), wanted.sinks);
  for (const auto member : {&AttentionInputs::bias, &AttentionInputs::key_bias}) {
    const Tensor& bias = wanted.*member;
    if (bias.defined() && of_rows.defined() && (bias.dim() == 0 || bias.size(-1) == 1))
      gradients.*member = finish(summed_like(of_rows, bias.shape()), bias);
  }
}

Tensor column_of(const Tensor& statistics, int which, const Tensor& q) {
  return reshaped(narrowed(statistics, 2, which, 1), leading(q.shape(), 1));
}

/// [H, 1], or [1] where q has no heads.
Tensor sinks_by_row(const AttentionInputs& inputs) {
  return reshaped(widened(inputs.sinks), inputs.q.dim() > 2 ? Shape(inputs.sinks.numel(), 1) : Shape(1));
}

}  // namespace

Attended attend(const AttentionCall& call, const AttentionInputs& inputs, std::optional<Route> given) {
  const Tensor& q = inputs.q;
  const Shape rows = leading(q.shape(), 1), shape = concatenated(rows, inputs.v.size(-1));
  if (rows.numel() == 0 || has_no_pairs(call, inputs.k)) return {zeros(shape, q.options()), {}, {}};

  Arrangement arranged(call, inputs);
  AttentionProblem& p = arranged.problem;
  const Route route = given ? *given : choose_route(call, inputs, p);
  const Tensor statistics = empty({p.head_count, p.q.rows, 2}, {compute_dtype(q.dtype()), q.device()});
  p.statistics = statistics.data_ptr();
  const FunctionTables functions(p, call, inputs, false);
  AttentionCall routed = call;
  if (route.packed_heads) routed.pairs = repeated_rows(call.pattern().impl(), p.q.heads / p.k.heads);
  if (route.stored_keys) {
    const StoredKeys stored = arranged.take_keys_as_stored(route);
    const Tensor out = arranged.write(p.out, q, shape);
    attend_to_stored_keys(p, row_lists(call.pattern().impl(), Along::rows, false, q.device()), stored);
    functions.require_good_indices();
    return {arranged.finished(out, q.dtype()), statistics, route};
  }
  arranged.take(route);
  const Tensor out =
      arranged.write(p.out, q, route.packed_heads ? Shape(p.q.batch, p.q.heads, p.q.rows, shape[-1]) : shape);
  const Alarm alarm(p, routed, q.device());
  const Pass pass(routed, inputs, route, false);
  if (const int64_t parts = std::max<int64_t>(std::ssize(pass.parts), route.splits);
      parts > 1 && !route.works_in_place())
    run_forward_in_parts(p, pass, parts);
  else
    run_forward(p, pass);
  functions.require_good_indices();
  if (!route.mixed) pass.repair_on_a_gpu(p);
  if (alarm.rang_on_the_cpu()) {
    const Attended again = attend(on_a_pattern(call, inputs), inputs, Route());
    return {again.out, again.statistics, route};
  }
  return {arranged.finished(reshaped(out, shape), q.dtype()), statistics, route};
}

Tensor log_sums(const AttentionCall& call, const AttentionInputs& inputs, const Attended& attended) {
  const NoGrad unrecorded;
  const auto empty_rows = allow_anomalies();
  const Tensor& q = inputs.q;
  if (!attended.statistics.defined()) {
    Tensor lse = full(leading(q.shape(), 1), -kInfinity<double>, {compute_dtype(q.dtype()), q.device()});
    if (inputs.sinks.defined()) copy(lse, sinks_by_row(inputs));
    return lse;
  }
  const Tensor inverse = column_of(attended.statistics, 1, q);
  return where(eq(inverse, 0), -kInfinity<double>,
               column_of(attended.statistics, 0, q) * call.numbers.unit.wide - log(inverse));
}

AttentionInputs attention_gradients(const AttentionCall& call, const AttentionInputs& inputs, const Attended& attended,
                                    const AttentionResult& upstream, const AttentionInputs& wanted) {
  const Tensor &q = inputs.q, lse_grad = packed(upstream.lse);
  if (!attended.statistics.defined()) {
    std::vector<Tensor> nothing = wanted.listed();
    for (Tensor& x : nothing) x = x.defined() ? zeros_like(x) : x;
    AttentionInputs gradients(nothing);
    if (lse_grad.defined()) add_row_gradients(gradients, wanted, lse_grad, {});
    return gradients;
  }

  Arrangement arranged(call, inputs);
  AttentionProblem& p = arranged.problem;
  Route route = attended.route;
  route.packed_heads = 0;
  arranged.take(route);
  const bool is_exact = needs_exact_deltas(call, inputs, wanted);
  if (is_exact) sum_deltas_if_possible(p, call, q.device());
  p.out = arranged.read(attended.out);
  p.out_grad = arranged.read(upstream.out);
  p.statistics = attended.statistics.data_ptr();
  const Tensor with_rounding = is_exact && !p.sums_deltas
                                   ? with_rounding_of_deltas(lse_grad, call, inputs, attended.out, upstream.out)
                                   : lse_grad;
  p.lse_grad = elements<void>(with_rounding);
  const Pass pass(call, inputs, p.route, true);
  const bool keeps_deltas = (q.device().is_cpu() && (p.route.tile == 0 || p.route.mixed || p.route.gathered)) ||
                            inputs.sinks.defined() || (route.works_in_place() && pass.parts.size() > 1);
  const Tensor deltas = keeps_deltas ? empty(leading(q.shape(), 1), attended.statistics.options()) : Tensor();
  p.deltas = elements<void>(deltas);
  const TableGradients tables(p, wanted, q.device());
  const FunctionTables functions(p, call, inputs, true);

  const Alarm alarm(p, call, q.device());
  AttentionInputs gradients = run_backward(arranged, inputs, pass);
  if (!route.mixed) pass.repair_on_a_gpu(p);
  if (alarm.rang_on_the_cpu()) {
    return attention_gradients(on_a_pattern(call, inputs), inputs, {attended.out, attended.statistics, Route()},
                               upstream, wanted);
  }
  gradients.q = arranged.finished(gradients.q, q.dtype());
  gradients.k = summed_over_groups(arranged, gradients.k, inputs.k);
  gradients.v = summed_over_groups(arranged, gradients.v, inputs.v);
  tables.finish(gradients);
  gradients.captured = functions.gradients(wanted.captured);

  const auto empty_rows = allow_anomalies();
  const Tensor inverse = column_of(attended.statistics, 1, q);
  Tensor of_sinks, of_rows = lse_grad.defined() ? where(eq(inverse, 0), 0, lse_grad) : Tensor();
  if (inputs.sinks.defined()) {
    const double unit = call.numbers.unit.wide;
    const Tensor lag = relu(column_of(attended.statistics, 0, q) - sinks_by_row(inputs) / unit);
    of_sinks = exp(lag * -unit) * inverse * -deltas;
    if (wanted.bias.defined() || wanted.key_bias.defined())
      of_rows = of_rows.defined() ? of_rows - of_sinks : -of_sinks;
  }
  add_row_gradients(gradients, wanted, of_sinks, of_rows);
  return gradients;
}

}  // namespace lacuna::detail
