#include "lacuna/ops/detail/row_gradient.h"

#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/counting.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/ops/sorting.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna {
namespace detail {
namespace {

/// The ops here may run in the middle of any other, so neither the tape nor fuse() may see them.
struct Unseen {
  Override<Recording> unrecorded{thread_modes().recording, Recording::off_in_a_walk};
  Override<Tracer*> untraced{current_tracer(), nullptr};
  Override<int> unchecked = allow_anomalies();
};

TableRows joined(const std::vector<TableRows>& parts) {
  std::vector<Tensor> indices, values;
  for (const auto& [index, rows] : parts) {
    indices.push_back(index.defined() ? index : arange(rows.size(0), {DType::i64, rows.device()}));
    values.push_back(rows);
  }
  return parts.size() == 1 ? TableRows{indices[0], values[0]} : TableRows{cat(indices), cat(values)};
}

}  // namespace

TableRows merged(const TableRows& rows, int64_t table_rows) {
  const auto [sorted, order] = sort(rows.indices);
  const int64_t count = sorted.numel();
  const Tensor is_first = pad(ne(sorted[{1, count}], sorted[{0, -1}]), {1, 0}, 1), places = cumsum(is_first, 0) - 1;
  const int64_t length = places.device().is_cpu() ? places[-1].item<int64_t>() + 1 : std::min(count, table_rows);
  return {added_to_zeros(length, places, where(is_first, sorted, 0)),
          added_to_zeros(length, added_to_zeros(count, order, places), rows.values)};
}

Tensor RowGradient::make(const Shape& table, const TableRows& rows) {
  const TensorOptions options = rows.values.options(), whole(DType::i64, options.device);
  if (table.numel() == 0) return zeros(table, options);
  if (rows.values.numel() == 0) return holding(table, {zeros({1}, whole), zeros({1, table[1]}, options)});
  const int64_t count = rows.indices.numel();
  return holding(table,
                 {reshaped(cloned(rows.indices, whole), {count}), reshaped(cloned(rows.values), {count, table[1]})});
}

Tensor RowGradient::holding(const Shape& table, TableRows rows) {
  const TensorOptions options = rows.values.options();
  Tensor out = deferred_tensor(table, options, std::make_unique<RowGradient>(table));
  RowGradient* self = of(out);
  self->state_.parts.push_back(std::move(rows));
  if (is_capturing()) {
    self->is_from_a_graph_ = true;
    after_replays(self, [self, storage = std::weak_ptr(impl(out).storage)] {
      if (!storage.expired() && self->after_graph_) self->state_ = *self->after_graph_;
    });
  }
  return out;
}

std::unique_lock<std::recursive_mutex> RowGradient::enter() {
  std::unique_lock lock(mutex_);
  if (is_capturing()) {
    require(is_made_by_capture(state_.parts[0].values),
            "a CapturedStep cannot use a sparse gradient from outside it; put zero_grad() and backward() in the step");
  } else if (is_from_a_graph_ && !after_graph_) {
    after_graph_ = state_;
  }
  return lock;
}

TableRows RowGradient::rows() {
  const auto lock = enter();
  if (state_.is_written_out) return {{}, table_};
  if (!state_.is_merged) {
    const Unseen unseen;
    state_ = {.parts = {merged(joined(state_.parts), shape[0])}, .is_merged = true};
  }
  return state_.parts[0];
}

Storage& RowGradient::memory() {
  const auto lock = enter();
  if (!state_.is_written_out) {
    const Unseen unseen;
    const auto [indices, values] = rows();
    const Tensor table = added_to_zeros(shape[0], indices, values);
    if (table_.defined()) {
      detail::copy(table_, table);  // Its address may be known.
    } else {
      table_ = table;
    }
    state_.is_written_out = true;
  }
  Storage& storage = *impl(table_).storage;
  return storage.deferred == nullptr ? storage : storage.deferred->memory();
}

Tensor RowGradient::copy() {
  const auto [indices, values] = rows();
  return holding(shape, {indices.defined() ? cloned(indices) : indices, cloned(values)});
}

void RowGradient::absorb(SparseGradient& other) {
  auto& giver = static_cast<RowGradient&>(other);
  for (RowGradient* each : {this, &giver}) {
    const auto lock = each->enter();
    if (each->state_.is_written_out) each->state_ = {.parts = {{{}, std::exchange(each->table_, {})}}};
  }
  state_.parts.insert(state_.parts.end(), giver.state_.parts.begin(), giver.state_.parts.end());
  state_.is_merged = false;
}

}  // namespace detail

TableRows nonzero_rows(const TensorArg& x) {
  const OpScope scope("nonzero_rows", x);
  detail::require(x.dim() == 2, "x must be a matrix, but its shape is ", x.shape());
  detail::RowGradient* sparse = detail::RowGradient::of(x);
  const auto [indices, values] = sparse != nullptr ? sparse->rows() : TableRows{{}, detach(x)};
  const Tensor kept = detail::owning(flatten(nonzero(any(values, 1))));
  return {indices.defined() ? index_select(indices, 0, kept) : kept, index_select(values, 0, kept)};
}

}  // namespace lacuna
