#include "lacuna/sparse/attention/arrangement.h"

#include <algorithm>
#include <utility>

#include "lacuna/ops/detail/widen.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

/// [..., H, rows, width] as [B, H, rows, width].
Shape four_dimensional(const Shape& shape) {
  return {leading(shape, 3).numel(), shape.size() > 2 ? shape[-3] : 1, shape[-2], shape[-1]};
}

int64_t padded_width(int64_t width, Device device) {
  return round_up(std::max<int64_t>(width, 1), device.is_cpu() ? 16 : 8);
}

bool has_rows_outside_heads(const Tensor& x) { return x.dim() > 2 && x.strides()[-3] < x.strides()[-2]; }

bool kernel_can_read(const Tensor& x) {
  if (x.dtype() != kernel_dtype(x) || x.size(3) != padded_width(x.size(3), x.device()) || x.strides()[3] != 1)
    return false;
  if (x.device().is_cpu()) return true;
  for (int dim = 0; dim < 3; ++dim) {
    if (x.size(dim) > 1 && (x.strides()[dim] == 0 || x.strides()[dim] % 8 != 0)) return false;
  }
  return reinterpret_cast<std::uintptr_t>(x.data_ptr()) % 16 == 0;
}

Tensor allocate_like(const Tensor& model, const Shape& shape) {
  const TensorOptions options(kernel_dtype(model), model.device());
  const int64_t width = padded_width(shape[3], model.device());
  if (!has_rows_outside_heads(model)) return empty({shape[0], shape[1], shape[2], width}, options);
  return transposed(empty({shape[0], shape[2], shape[1], width}, options), 1, 2);
}

}  // namespace

Arrangement::Arrangement(const AttentionCall& call, const AttentionInputs& inputs) {
  problem.k = read(inputs.k);
  problem.v = read(inputs.v);
  problem.k.by_key_head = problem.v.by_key_head = true;
  problem.dtype = kernel_dtype(inputs.q);
  problem.dropout = call.dropout;
  static_cast<ScoreNumbers&>(problem.rule) = call.numbers;
  read_queries(call, inputs, inputs.q);
  for (std::size_t i = 0; i < ScoreRule::kByHead.size(); ++i)
    problem.rule.*ScoreRule::kByHead[i] = read_heads(inputs.*AttentionInputs::kByHead[i]);
}

void Arrangement::pack_heads(const AttentionCall& call, const AttentionInputs& inputs) {
  const int64_t rows = problem.q.heads / problem.k.heads * problem.q.rows;
  read_queries(call, inputs, reshaped(inputs.q, concatenated(leading(inputs.k.shape(), 2), {rows, inputs.q.size(-1)})));
}

void Arrangement::read_queries(const AttentionCall& call, const AttentionInputs& inputs, const Tensor& q) {
  const Shape batch = leading(q.shape(), 2), patterns = leading(call.pattern.shape(), 2);
  problem.q = read(q);
  problem.head_count = batch.numel();
  problem.masked_matrix = problem.pattern_matrix = BatchIndexer(patterns, batch);
  if (inputs.mask.defined())
    problem.masked_matrix = BatchIndexer(broadcast_shapes(patterns, leading(inputs.mask.shape(), 2)), batch);
  for (std::size_t i = 0; i < ScoreRule::kByPair.size(); ++i) {
    const auto table = AttentionInputs::kByPair[i];
    problem.rule.*ScoreRule::kByPair[i] =
        read_pairs(inputs.*table, table == &AttentionInputs::entry_bias ? 1 : 2, batch);
  }
}

Heads Arrangement::read(const Tensor& input) {
  Tensor x = reshaped(input, four_dimensional(input.shape()));
  if (!kernel_can_read(x)) {
    const Tensor unpadded = std::exchange(x, allocate_like(x, x.shape()));
    if (x.size(3) > unpadded.size(3)) fill(x, 0);
    copy(narrowed(x, 3, 0, unpadded.size(3)), unpadded);
  }
  return describe(x);
}

Tensor Arrangement::write(Heads& heads, const Tensor& model, const Shape& shape) {
  const Tensor x = allocate_like(model, four_dimensional(shape));
  heads = describe(x);
  return reshaped(narrowed(x, 3, 0, shape[-1]), shape);
}

Tensor Arrangement::finished(const Tensor& result, DType dtype) {
  const bool padded = result.size(-1) != padded_width(result.size(-1), result.device());
  if (!padded && result.dtype() == dtype) return owning(result);
  const TensorOptions options(dtype, result.device());
  if (!has_rows_outside_heads(result)) return cloned(result, options);
  return owning(transposed(cloned(transposed(result, -3, -2), options), -3, -2));
}

Heads Arrangement::describe(const Tensor& x) {
  kept_.push_back(x);
  const Shape strides = x.strides();
  return {x.data_ptr(), strides[0], strides[1], strides[2], x.size(0), x.size(1), x.size(2), x.size(3)};
}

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
