#include "lacuna/sparse/products/raw_products.h"

#include "lacuna/ops/detail/widen.h"
#include "lacuna/sparse/pattern/csr.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

Tensor aligned(const Tensor& x) {
  const Tensor ready = packed(x, kernel_dtype(x));
  return reinterpret_cast<std::uintptr_t>(ready.data_ptr()) % 32 == 0 ? ready : cloned(ready);
}

/// x broadcast to [batch..., own...], but with 1s for the batch if all its members would be the same.
Tensor members_of(const Tensor& x, const Shape& batch, const Shape& own) {
  const bool is_shared = leading(x.shape(), static_cast<int>(own.size())).numel() == 1;
  return broadcast(x, concatenated(is_shared ? Shape(std::vector<int64_t>(batch.size(), 1)) : batch, own));
}

/// Tiles are whole, so rows are padded with zeros to a multiple of their side, and so is the width.
Shape padded_shape(const RawProduct& call, const Shape& shape, Device device) {
  return concatenated(leading(shape, 2), {round_up(shape[-2], call.side),
                                          round_up(shape[-1], device.is_cuda() && call.side == 1 ? 8 : 16)});
}

Tensor corner(const Tensor& x, const Shape& shape) { return view(x, shape, x.strides()); }

Tensor flat_rows(const RawProduct& call, const Tensor& x) {
  const auto outer = static_cast<int>(call.batch.size());
  const int64_t rows = product(x.shape(), outer, x.dim() - 1);
  return broadcast(reshaped(x, {product(x.shape(), 0, outer), rows, x.size(-1)}),
                   {call.batch.numel(), rows, x.size(-1)});
}

Tensor dense_operand(const RawProduct& call, const Tensor& x) {
  const Tensor given = members_of(x, call.batch, concatenated(leading(call.shape, 2), {x.size(-2), x.size(-1)}));
  const Shape shape = padded_shape(call, given.shape(), x.device());
  if (shape == given.shape()) return flat_rows(call, aligned(given));
  const Tensor padded = zeros(shape, {kernel_dtype(x), x.device()});
  copy(corner(padded, given.shape()), given);
  return flat_rows(call, padded);
}

void add_plan(SparseProduct& problem, ProductKernel kernel, const PatternImpl& pattern, Device device) {
  const bool is_sddmm = problem.product == Product::sddmm;
  if (kernel == ProductKernel::cusparse) {
    const auto narrow = [&] { return packed(pattern.csr(device).offsets, DType::i32); };
    problem.narrow_offsets = elements<std::int32_t>(pattern.plan(device, 0, narrow));
  } else if (kernel == ProductKernel::entries || (device.is_cuda() && is_sddmm && kernel != ProductKernel::rows)) {
    problem.entry_rows = elements<int64_t>(entry_rows(pattern, device));
  } else if (device.is_cuda() && kernel != ProductKernel::tiny) {
    problem.rows_by_length = elements<int64_t>(rows_by_length(pattern, device));
  }
}

void run(const RawProduct& call, Product product, const Tensor& values, const Tensor& by_row, Tensor by_column) {
  const PatternImpl& pattern = call.layout.impl();
  const Device device = values.device();
  const int64_t batch = values.size(0), width = by_row.size(2);
  if (product == Product::sddmm && call.kernel == ProductKernel::tiles && device.is_cpu())
    by_column = cloned(transposed(reshaped(by_column, {batch, by_column.size(1) / call.side, call.side, width}), 2, 3));
  if (product == Product::spmm && call.kernel == ProductKernel::entries && row_lengths(pattern).shortest == 0)
    fill(by_row, 0);
  SparseProduct problem{product,
                        values.dtype(),
                        entries_of(pattern, device, call.side),
                        batch,
                        width,
                        {values.data_ptr(), by_row.data_ptr(), by_column.data_ptr()},
                        {values.strides()[0], by_row.strides()[0], by_column.strides()[0]}};
  problem.turned_entries = call.turned_entries, problem.present = call.present;
  add_plan(problem, call.kernel, pattern, device);
  const ProductKernels& family = kernels<ProductKernels>(device);
  const std::array by_kernel{family.rows, family.entries, family.tiles, family.cusparse, family.tiny};
  by_kernel.at(static_cast<int>(call.kernel) - static_cast<int>(ProductKernel::rows))(problem);
}

}  // namespace

Tensor RawProduct::sddmm(const Tensor& a, const Tensor& b) const {
  const int64_t stored = Shape(layout.nnz(), side, side).numel();
  if (batch.numel() == 0 || stored == 0 || a.size(-1) == 0) return zeros(concatenated(batch, stored), a.options());
  const Tensor values = empty(concatenated(batch, stored), {kernel_dtype(a), a.device()});
  run(*this, Product::sddmm, reshaped(values, {batch.numel(), stored}), dense_operand(*this, a),
      dense_operand(*this, b));
  return packed(values, a.dtype());
}

Tensor RawProduct::spmm(const Tensor& values, const Tensor& x) const {
  const Shape result = concatenated(concatenated(batch, leading(shape, 1)), x.size(-1));
  const int64_t stored = values.size(-1);
  if (result.numel() == 0 || stored == 0) return zeros(result, x.options());
  const Tensor out = empty(padded_shape(*this, result, x.device()), {kernel_dtype(x), x.device()});
  const Tensor weights = aligned(members_of(values, batch, {stored}));
  run(*this, Product::spmm, broadcast(reshaped(weights, {weights.numel() / stored, stored}), {batch.numel(), stored}),
      flat_rows(*this, out), dense_operand(*this, x));
  return out.shape() == result ? packed(out, x.dtype()) : cloned(corner(out, result), x.options());
}

}  // namespace lacuna::detail
