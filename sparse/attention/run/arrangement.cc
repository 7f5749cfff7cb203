#include "lacuna/sparse/attention/run/arrangement.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "lacuna/ops/detail/widen.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

/// [..., H, rows, width] as [B, H, rows, width].
Shape four_dimensional(const Shape& shape) {
  return {leading(shape, 3).numel(), shape.size() > 2 ? shape[-3] : 1, shape[-2], shape[-1]};
}

int64_t padded(int64_t width, int64_t multiple) { return round_up(std::max<int64_t>(width, 1), multiple); }

Heads sizes_of(const Tensor& x) {
  const Shape shape = four_dimensional(x.shape());
  return {.batch = shape[0], .heads = shape[1], .rows = shape[2], .width = padded(shape[3], 8)};
}

bool has_rows_outside_heads(const Tensor& x) { return x.dim() > 2 && x.strides()[-3] < x.strides()[-2]; }

bool kernel_can_read(const Tensor& x, int64_t multiple, DType dtype) {
  if (x.dtype() != dtype || x.size(3) != padded(x.size(3), multiple) || x.strides()[3] != 1) return false;
  if (x.device().is_cpu()) {
    // Pairs of bf16 are read as one word.
    const int64_t steps = (x.strides()[0] | x.strides()[1] | x.strides()[2]) * element_size(dtype);
    return (std::bit_cast<int64_t>(x.data_ptr()) | steps) % 4 == 0;
  }
  if (x.size(2) > 1 && x.strides()[2] > INT32_MAX) return false;
  for (int dim = 0; dim < 3; ++dim) {
    if (x.size(dim) > 1 && (x.strides()[dim] == 0 || x.strides()[dim] % 8 != 0)) return false;
  }
  return reinterpret_cast<std::uintptr_t>(x.data_ptr()) % 16 == 0;
}

Tensor allocate_like(const Tensor& model, const Shape& shape, int64_t multiple, DType dtype) {
  const TensorOptions options(dtype, model.device());
  const int64_t width = padded(shape[3], multiple);
  if (!has_rows_outside_heads(model)) return empty({shape[0], shape[1], shape[2], width}, options);
  return transposed(empty({shape[0], shape[2], shape[1], width}, options), 1, 2);
}

}  // namespace

Tensor readable(const Tensor& input, int64_t multiple, DType dtype) {
  Tensor x = reshaped(input, four_dimensional(input.shape()));
  if (kernel_can_read(x, multiple, dtype)) return x;
  Tensor padded_copy = allocate_like(x, x.shape(), multiple, dtype);
  if (padded_copy.size(3) > x.size(3)) fill(padded_copy, 0);
  copy(narrowed(padded_copy, 3, 0, x.size(3)), x);
  return padded_copy;
}

Heads heads_in(const Tensor& x) {
  const Shape strides = x.strides();
  return {x.data_ptr(), strides[0], strides[1], strides[2], x.size(0), x.size(1), x.size(2), x.size(3)};
}

Arrangement::Arrangement(const AttentionCall& call, const AttentionInputs& inputs) : call_(call), inputs_(inputs) {
  problem.q = sizes_of(inputs.q), problem.k = sizes_of(inputs.k), problem.v = sizes_of(inputs.v);
  problem.dtype = kernel_dtype(inputs.q);
  problem.dropout = call.dropout;
  problem.rounds_to_tf32 = call.allows_tf32 && problem.dtype == DType::f32;
  static_cast<ScoreNumbers&>(problem.rule) = call.numbers;
  read_tables_for(leading(inputs.q.shape(), 2));
  for (std::size_t i = 0; i < ScoreRule::kByHead.size(); ++i)
    problem.rule.*ScoreRule::kByHead[i] = read_heads(inputs.*AttentionInputs::kByHead[i]);
}

void Arrangement::take(const Route& route) {
  problem.route = route;
  multiple_ = inputs_.q.device().is_cpu() && !route.narrow_rows ? 16 : 8;
  Tensor q = inputs_.q;
  if (route.packed_heads) {
    const Shape batch = leading(inputs_.k.shape(), 2);
    q = reshaped(q, concatenated(batch, {problem.q.heads / problem.k.heads * problem.q.rows, q.size(-1)}));
    read_tables_for(batch);
  }
  problem.q = read(q), problem.k = read(inputs_.k), problem.v = read(inputs_.v);
  problem.k.by_key_head = problem.v.by_key_head = true;
}

StoredKeys Arrangement::take_keys_as_stored(const Route& route) {
  problem.route = route;
  multiple_ = 16;
  problem.q = read(inputs_.q);
  const Tensor k = reshaped(inputs_.k, four_dimensional(inputs_.k.shape())),
               v = reshaped(inputs_.v, four_dimensional(inputs_.v.shape()));
  problem.k = describe(k), problem.v = describe(v);
  for (Heads* x : {&problem.k, &problem.v}) x->width = padded(x->width, multiple_), x->by_key_head = true;
  return {k.dtype(), {k.size(3), v.size(3)}, {k.strides()[3], v.strides()[3]}};
}

void Arrangement::read_tables_for(const Shape& batch) {
  const Shape given =
      call_.selection() != nullptr ? call_.selection()->matrices() : leading(call_.pattern().shape(), 2);
  // A selection may have a matrix for each group of heads, so the heads count as two dimensions.
  const auto in_groups = [&](const Shape& shape) {
    if (given.empty() || shape.empty()) return shape;
    const int64_t groups = std::min(shape[-1], given[-1]);
    return concatenated(leading(shape, 1), {groups, shape[-1] / groups});
  };
  const Shape patterns = in_groups(given), heads = in_groups(batch);
  problem.head_count = batch.numel();
  problem.masked_matrix = problem.pattern_matrix = BatchIndexer(patterns, heads);
  if (inputs_.mask.defined())
    problem.masked_matrix =
        BatchIndexer(broadcast_shapes(patterns, in_groups(leading(inputs_.mask.shape(), 2))), heads);
  for (std::size_t i = 0; i < ScoreRule::kByPair.size(); ++i) {
    const auto table = AttentionInputs::kByPair[i];
    problem.rule.*ScoreRule::kByPair[i] =
        read_pairs(inputs_.*table, table == &AttentionInputs::entry_bias ? 1 : 2, batch);
  }
}

Heads Arrangement::read(const Tensor& input) { return describe(readable(input, multiple_, problem.input_dtype())); }

Tensor Arrangement::write(Heads& heads, const Tensor& model, const Shape& shape, bool holds_sums) {
  const Tensor x = allocate_like(model, four_dimensional(shape), multiple_,
                                 holds_sums ? compute_dtype(problem.dtype) : problem.dtype);
  if (holds_sums) fill(x, 0);
  heads = describe(x);
  return reshaped(narrowed(x, 3, 0, shape[-1]), shape);
}

bool Arrangement::are_side_by_side() const {
  const Heads& q = problem.q;
  int64_t before = 0;
  for (const Heads* x : {&q, &problem.k, &problem.v}) {
    if (x->data != static_cast<std::byte*>(q.data) + before * element_size(problem.dtype) || x->rows != q.rows ||
        x->row_stride != q.row_stride)
      return false;
    before += x->heads * x->width;
  }
  return before == q.row_stride;
}

AttentionInputs Arrangement::write_side_by_side() {
  const Tensor all = empty({problem.q.batch, problem.q.rows, problem.q.row_stride}, inputs_.q.options());
  int64_t before = 0;
  const auto next = [&](Heads& heads, const Tensor& model) {
    const Shape shape = four_dimensional(model.shape());
    const Tensor columns = narrowed(all, 2, std::exchange(before, before + shape[1] * shape[3]), shape[1] * shape[3]);
    const Tensor x = transposed(reshaped(columns, {shape[0], shape[2], shape[1], shape[3]}), 1, 2);
    heads = describe(x);
    heads.by_key_head = heads.heads < problem.q.heads;
    return reshaped(x, model.shape());
  };
  return {next(problem.q_grad, inputs_.q), next(problem.k_grad, inputs_.k), next(problem.v_grad, inputs_.v), {}};
}

Tensor Arrangement::finished(const Tensor& result, DType dtype) const {
  if (result.size(-1) == padded(result.size(-1), multiple_) && result.dtype() == dtype) return owning(result);
  const TensorOptions options(dtype, result.device());
  if (!has_rows_outside_heads(result)) return cloned(result, options);
  return owning(transposed(cloned(transposed(result, -3, -2), options), -3, -2));
}

Heads Arrangement::describe(const Tensor& x) { return heads_in(kept_.emplace_back(x)); }

PairTable Arrangement::read_pairs(Tensor table, int own_dims, const Shape& batch) {
  if (!table.defined()) return {};
  const bool is_learned = table.requires_grad();
  for (int dim = 0; dim < table.dim() && !is_learned; ++dim) {
    if (table.strides()[dim] == 0) table = narrowed(table, dim, 0, 1);
  }
  const Tensor& x =
      kept_.emplace_back(packed(table, is_floating_point(table.dtype()) ? kernel_dtype(table) : table.dtype()));
  const int64_t rows = own_dims == 2 && x.dim() > 1 ? x.size(-2) : 1, columns = x.dim() > 0 ? x.size(-1) : 1;
  return {.data = x.data_ptr(),
          .is_learned = is_learned,
          .dtype = x.dtype(),
          .matrix = BatchIndexer(leading(x.shape(), own_dims), batch),
          .matrix_stride = rows * columns,
          .row_stride = rows > 1 ? columns : 0,
          .column_stride = columns > 1 ? 1 : 0};
}

HeadTable Arrangement::read_heads(const Tensor& table) {
  if (!table.defined()) return {};
  const Tensor& x = kept_.emplace_back(packed(table, compute_dtype(problem.dtype)));
  return {.data = x.data_ptr(), .length = x.numel() / x.size(0), .count = x.numel()};
}

}  // namespace lacuna::detail
