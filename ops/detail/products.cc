#include "lacuna/ops/detail/products.h"

#include <bit>

#include "lacuna/ops/detail/matmul_kernels.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/early_casts.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

/// x [batch, rows, columns] as BLAS can read it. It is replaced by a copy if its strides or its dtype do not suit.
Matrices for_blas(Tensor& x, DType dtype) {
  if (x.dtype() != dtype) x = cloned(x, {dtype, x.device()});
  for (const int along : {2, 1}) {
    const int across = 3 - along;
    const int64_t pitch = x.size(across) == 1 ? x.size(along) : x.strides()[across];
    if ((x.strides()[along] == 1 || x.size(along) == 1) && pitch >= x.size(along) && pitch <= INT32_MAX) {
      return {x.data_ptr(), along == 1, pitch, x.strides()[0]};
    }
  }
  x = cloned(x);
  return {x.data_ptr(), false, x.size(2), x.strides()[0]};
}

/// BLAS first copies the right operand, and 16 bits must be widened before that. Only many rows repay this. The kernel
/// for few rows keeps plain sums, which bounds their length.
bool has_few_rows(const Tensor& left) {
  constexpr int64_t kLongestSum = 1 << 16;
  return left.device().is_cpu() && left.dtype() != DType::f64 && left.size(2) <= kLongestSum &&
         left.size(1) <= (left.dtype() == DType::f32 ? 8 : 32);
}

}  // namespace

void require_linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  require_float(x, "x");
  require_parameter_for(x, weight, "weight", weight.shape());
  require(weight.dim() == 2 && x.dim() > 0 && x.size(-1) == weight.size(1), "x has shape ", x.shape(),
          ", which does not suit a weight [out, in] of shape ", weight.shape());
  require_parameter_for(x, bias, "bias", {weight.size(0)});
}

bool is_in_packs(const Tensor& x) {
  return x.is_contiguous() && (std::bit_cast<int64_t>(x.data_ptr()) | x.size(-1) * element_size(x.dtype())) % 16 == 0;
}

bool can_overlap_epilogue(const Tensor& left, const Tensor& weight, int64_t width) {
  constexpr int64_t kLongest = 1 << 22;  // The tiles are counted in 32 bits.
  return left.device().is_cuda() && gpu::architecture(left.device().index()) == 90 && element_size(left.dtype()) == 2 &&
         left.size(0) * width >= kLargeResult && std::max(left.size(0), width) <= kLongest && left.size(1) > 0 &&
         width % 8 == 0 && is_in_packs(left) && is_in_packs(weight);
}

void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, const Epilogue& epilogue) {
  const int64_t k = a.size(-1), n = b.size(-1);
  if (k == 0) epilogue.addend.defined() ? copy(out, reshaped(epilogue.addend, out.shape())) : fill(out, 0);
  if (k == 0 && epilogue.bias.defined()) add_into(out, out, epilogue.bias);
  if (out.numel() == 0 || k == 0) return;

  // Against a single matrix, the whole batch is one tall matrix.
  const Shape batch = leading(out.shape(), 2);
  const bool folds = leading(b.shape(), 2).numel() == 1;
  const int64_t count = folds ? 1 : batch.numel(), m = out.numel() / n / count;
  require(m <= INT32_MAX && n <= INT32_MAX && k <= INT32_MAX, "BLAS takes sizes of up to ", INT32_MAX, ", not ",
          Shape(m, n, k));
  Tensor left = reshaped(broadcast(a, concatenated(batch, {a.size(-2), k})), {count, m, k});
  Tensor right = reshaped(folds ? b : broadcast(b, concatenated(batch, {k, n})), {count, k, n});
  const DType working = kernel_dtype(a);
  const bool is_few = !epilogue.addend.defined() && has_few_rows(left);
  if (is_few) left = packed(left, working);
  const DType of_right = is_few ? b.dtype() : working;
  (is_few ? multiply_few_rows : kernels<MatmulKernels>(a.device()).multiply)(
      {out, for_blas(left, working), for_blas(right, of_right), count, m, n, k, of_right,
       cast_weights({epilogue.bias}, working), epilogue.addend, epilogue.gelu});
}

Tensor product_of(const Tensor& a, const Tensor& b, DType dtype, const Epilogue& epilogue) {
  const Shape batch = broadcast_shapes(leading(a.shape(), 2), leading(b.shape(), 2));
  const Tensor out =
      empty(concatenated(batch, {a.size(-2), b.size(-1)}), {dtype == a.dtype() ? kernel_dtype(a) : dtype, a.device()});
  multiply_into(out, a, b, epilogue);
  return packed(out, dtype);
}

}  // namespace lacuna::detail
