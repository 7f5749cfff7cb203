#include <cublas_v2.h>

#include <map>
#include <memory>

#include <cublasLt.h>
#include <algorithm>
#include <bit>
#include "lacuna/ops/cuda/few_rows.h"
#include "lacuna/ops/detail/formulas.h"
#include "lacuna/ops/detail/matmul_kernels.h"
#include "lacuna/tensor/create.h"
#include "lacuna/tensor/cuda/runtime.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/per_thread.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/raw_array.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

void check(cublasStatus_t status) {
  require(status == CUBLAS_STATUS_SUCCESS, "cuBLAS error: ", cublasGetStatusString(status));
}

/// This thread's handle for the selected device, on its current stream.
cublasHandle_t handle() {
  using Owner = std::unique_ptr<cublasContext, decltype([](cublasHandle_t owned) { cublasDestroy(owned); })>;
  auto& handles = per_thread<std::map<int, std::pair<Owner, cudaStream_t>>>();
  auto& [owner, stream] = handles[cuda::current_device()];
  if (owner == nullptr) {
    cublasHandle_t created = nullptr;
    check(cublasCreate(&created));
    owner.reset(created);
    check(cublasSetMathMode(created, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }
  if (stream != cuda::stream()) check(cublasSetStream(owner.get(), stream = cuda::stream()));
  return owner.get();
}

cudaDataType data_type(DType dtype) {
  if (dtype == DType::f16) return CUDA_R_16F;
  if (dtype == DType::bf16) return CUDA_R_16BF;
  return dtype == DType::f32 ? CUDA_R_32F : CUDA_R_64F;
}

/// In bytes, up to the most that cuBLAS can use.
uint32_t alignment(const void* data) {
  return 1U << std::min(8, std::countr_zero(reinterpret_cast<std::uintptr_t>(data)));
}

cublasOperation_t operation(const Matrices& x) { return x.column_major ? CUBLAS_OP_T : CUBLAS_OP_N; }

// cuBLAS is column-major, so it is asked for the transpose: b^T a^T.

/// cuBLASLt does the rest of the work as the result leaves the registers, and takes its scratch memory from us. Returns
/// false if it has no kernel for that.
template <class Scalar>
bool multiply_with_epilogue(const Product& p, cublasComputeType_t compute) {
  // Given scratch memory, a kernel clears some before it starts. That pays only if the sums are worth splitting.
  const bool fills_the_gpu = p.m * p.n >= 1 << 21 && p.k <= std::max(p.m, p.n);
  const std::size_t workspace_bytes = fills_the_gpu ? 0 : 32 << 20;
  const auto layout = [&](const Matrices& x, DType dtype, int64_t rows, int64_t columns) {
    cublasLtMatrixLayoutOpaque_t described;
    if (x.column_major) std::swap(rows, columns);
    check(cublasLtMatrixLayoutInit(&described, data_type(dtype), columns, rows, x.pitch));
    return described;
  };
  void* const last = (p.gelu.defined() ? p.gelu : p.out).data_ptr();
  const Matrices out{last, p.out.dtype(), false, p.n, 0};
  const void* addend = p.addend.defined() ? p.addend.data_ptr() : last;
  auto first = layout(p.b, p.dtype, p.k, p.n), second = layout(p.a, p.dtype, p.m, p.k),
       result = layout(out, p.out.dtype(), p.m, p.n);

  cublasLtMatmulDescOpaque_t work;
  check(cublasLtMatmulDescInit(&work, compute, data_type(compute_dtype(p.dtype))));
  const auto set = [&](cublasLtMatmulDescAttributes_t name, const auto value) {
    check(cublasLtMatmulDescSetAttribute(&work, name, static_cast<const void*>(&value), sizeof(value)));
  };
  // The choice of a kernel counts on an aligned bias.
  const Tensor bias = p.bias.defined() && alignment(p.bias.data_ptr()) < 16 ? cloned(p.bias) : p.bias;
  set(CUBLASLT_MATMUL_DESC_TRANSA, operation(p.b));
  set(CUBLASLT_MATMUL_DESC_TRANSB, operation(p.a));
  if (bias.defined()) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, p.gelu.defined() ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data_ptr());
  }
  if (p.gelu.defined()) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, p.out.data_ptr());
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, p.n);
  }

  cublasLtMatmulPreferenceOpaque_t wishes;
  check(cublasLtMatmulPreferenceInit(&wishes));
  const auto wish = [&](cublasLtMatmulPreferenceAttributes_t name, const auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(&wishes, name, &value, sizeof(value)));
  };
  wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
  wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(p.b.data));
  wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(p.a.data));
  wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(addend));
  wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(out.data));

  auto* const library = reinterpret_cast<cublasLtHandle_t>(handle());  // One holds the other.
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  cublasLtMatmulAlgoGetHeuristic(library, &work, &first, &second, &result, &result, &wishes, 1, &best, &found);
  if (found == 0) return false;
  const Tensor workspace = empty({best.workspaceSize}, {DType::u8, p.out.device()});
  const Scalar one = 1, kept = p.addend.defined() ? 1 : 0;
  return cublasLtMatmul(library, &work, &one, p.b.data, &first, p.a.data, &second, &kept, addend, &result, last,
                        &result, &best.algo, workspace.data_ptr(), best.workspaceSize,
                        cuda::stream()) == CUBLAS_STATUS_SUCCESS;
}

template <class Scalar>
void multiply_with(const Product& p, cublasComputeType_t compute) {
  const bool has_epilogue = p.bias.defined() || p.addend.defined();
  if (p.batch == 1 && (has_epilogue || element_size(p.dtype) == 2) && multiply_with_epilogue<Scalar>(p, compute))
    return;
  if (p.addend.defined() && !p.addend.is_same(p.out)) copy(p.out, reshaped(p.addend, p.out.shape()));
  const Scalar one = 1, kept = p.addend.defined() ? 1 : 0;
  const cudaDataType type = data_type(p.dtype), out_type = data_type(p.out.dtype());
  void* out = p.out.data_ptr();
  if (p.batch == 1) {
    check(cublasGemmEx_64(handle(), operation(p.b), operation(p.a), p.n, p.m, p.k, &one, p.b.data, type, p.b.pitch,
                          p.a.data, type, p.a.pitch, &kept, out, out_type, p.n, compute, CUBLAS_GEMM_DEFAULT));
  } else {
    check(cublasGemmStridedBatchedEx_64(handle(), operation(p.b), operation(p.a), p.n, p.m, p.k, &one, p.b.data, type,
                                        p.b.pitch, p.b.batch_stride, p.a.data, type, p.a.pitch, p.a.batch_stride, &kept,
                                        out, out_type, p.n, p.m * p.n, p.batch, compute, CUBLAS_GEMM_DEFAULT));
  }
  if (p.bias.defined()) add_into(p.out, p.out, p.bias);
  if (p.gelu.defined()) FormulaKernels::cuda.evaluate(Formula::gelu_tanh, MapLayout(p.gelu, {p.out}), p.dtype);
}

/// Each row reads the weight again, so several need one that stays in the cache.
bool has_few_rows(const Product& p) {
  const auto is_in_packs = [](const Matrices& x) {
    return x.pitch % cuda::FewRows::kPack == 0 && alignment(x.data) >= 16;
  };
  return p.batch == 1 && (p.m == 1 || (p.m <= 4 && p.m * p.n * p.k <= 1 << 23)) && p.k <= 1 << 14 &&
         p.k % cuda::FewRows::kPack == 0 && element_size(p.dtype) == 2 && p.out.dtype() == p.dtype &&
         !p.a.column_major && p.b.column_major && is_in_packs(p.a) && is_in_packs(p.b) && !p.gelu.defined();
}

void multiply_matrices(const Product& p) {
  if (has_few_rows(p)) {
    return cuda::multiply({p.out.data_ptr(), p.a.data, p.b.data, elements<void>(p.bias), elements<void>(p.addend),
                           p.a.pitch, p.b.pitch, p.n, static_cast<int>(p.m), static_cast<int>(p.k), p.dtype});
  }
  if (p.dtype == DType::f64) return multiply_with<double>(p, CUBLAS_COMPUTE_64F);
  multiply_with<float>(p, p.dtype == DType::f32 && allow_tf32() ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F);
}

}  // namespace

const MatmulKernels MatmulKernels::cuda{multiply_matrices};

}  // namespace lacuna::detail
