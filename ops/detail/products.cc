#include "lacuna/ops/detail/products.h"

#include <bit>

#include "lacuna/ops/detail/matmul_kernels.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/early_casts.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

/// x [batch, rows, columns] as a kernel can read it. It is replaced by a copy if its strides or its dtype do not suit.
Matrices as_matrices(Tensor& x, DType dtype) {
  if (x.dtype() != dtype) x = cloned(x, {dtype, x.device()});
  for (const int along : {2, 1}) {
    const int across = 3 - along;
    const int64_t pitch = x.size(across) == 1 ? x.size(along) : x.strides()[across];
    if ((x.strides()[along] == 1 || x.size(along) == 1) && pitch >= x.size(along) && pitch <= INT32_MAX) {
      return {x.data_ptr(), dtype, along == 1, pitch, x.strides()[0]};
    }
  }
  x = cloned(x);
  return {x.data_ptr(), dtype, false, x.size(2), x.strides()[0]};
}

/// Whether it does not pay to copy the right operand first. Down a row-major one the sums are plain, which bounds them.
bool has_few_rows(const Tensor& left, const Tensor& right) {
  constexpr int64_t kLongestSum = 1 << 16;
  return left.device().is_cpu() && left.dtype() != DType::f64 && left.size(1) <= 8 &&
         (left.size(2) <= kLongestSum || right.strides()[1] == 1);
}

void multiply_few(const Tensor& out, Tensor left, Tensor right, const Tensor& bias) {
  const Tensor sums = out.dtype() == DType::f32 ? out : empty(out.shape(), DType::f32);
  left = packed(left, DType::f32);
  Matrices b = as_matrices(right, right.dtype());
  if (right.size(2) == 1 && b.pitch == 1) b.column_major = true;
  multiply_few_rows({sums,
                     as_matrices(left, DType::f32),
                     b,
                     left.size(0),
                     left.size(1),
                     right.size(2),
                     left.size(2),
                     b.dtype,
                     bias,
                     {},
                     {}});
  if (sums.dtype() != out.dtype()) copy(out, sums);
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
  require(m <= INT32_MAX && n <= INT32_MAX && k <= INT32_MAX, "a product takes sizes of up to ", INT32_MAX, ", not ",
          Shape(m, n, k));
  Tensor left = reshaped(broadcast(a, concatenated(batch, {a.size(-2), k})), {count, m, k});
  Tensor right = reshaped(folds ? b : broadcast(b, concatenated(batch, {k, n})), {count, k, n});
  const DType dtype = element_size(b.dtype()) == 2 ? b.dtype() : a.dtype();
  const Tensor bias = cast_weights({epilogue.bias}, kernel_dtype(a));
  if (!epilogue.addend.defined()) {
    if (has_few_rows(left, right)) return multiply_few(out, left, right, bias);
    // A single column is the transpose of a single row.
    if (n == 1 && !bias.defined() && has_few_rows(transposed(right, 1, 2), transposed(left, 1, 2)))
      return multiply_few(out, transposed(right, 1, 2), transposed(left, 1, 2), {});
  }
  kernels<MatmulKernels>(a.device())
      .multiply({out, as_matrices(left, a.dtype()), as_matrices(right, b.dtype()), count, m, n, k, dtype, bias,
                 epilogue.addend, epilogue.gelu});
}

Tensor product_of(const Tensor& a, const Tensor& b, DType dtype, const Epilogue& epilogue) {
  const Shape batch = broadcast_shapes(leading(a.shape(), 2), leading(b.shape(), 2));
  Tensor out = empty(concatenated(batch, {a.size(-2), b.size(-1)}), {dtype, a.device()});
  multiply_into(out, a, b, epilogue);
  return out;
}

}  // namespace lacuna::detail
