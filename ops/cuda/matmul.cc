#include <cublas_v2.h>

#include <map>
#include <memory>

#include "lacuna/ops/detail/matmul_kernels.h"
#include "lacuna/tensor/cuda/runtime.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

void check(cublasStatus_t status) {
  require(status == CUBLAS_STATUS_SUCCESS, "cuBLAS error: ", cublasGetStatusString(status));
}

/// This thread's handle for the selected device, on its current stream.
cublasHandle_t handle() {
  using Owner = std::unique_ptr<cublasContext, decltype([](cublasHandle_t owned) { cublasDestroy(owned); })>;
  thread_local std::map<int, std::pair<Owner, cudaStream_t>> handles;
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

/// cuBLAS is column-major, so it is asked for the transpose: b^T a^T.
template <class Scalar>
void multiply_with(const Product& p, cublasComputeType_t compute) {
  const Scalar one = 1, kept = p.adds_to_out ? 1 : 0;
  const cudaDataType type = data_type(p.dtype);
  const auto operation = [](const Matrices& x) { return x.column_major ? CUBLAS_OP_T : CUBLAS_OP_N; };
  if (p.batch == 1) {
    return check(cublasGemmEx_64(handle(), operation(p.b), operation(p.a), p.n, p.m, p.k, &one, p.b.data, type,
                                 p.b.pitch, p.a.data, type, p.a.pitch, &kept, p.out, type, p.n, compute,
                                 CUBLAS_GEMM_DEFAULT));
  }
  check(cublasGemmStridedBatchedEx_64(handle(), operation(p.b), operation(p.a), p.n, p.m, p.k, &one, p.b.data, type,
                                      p.b.pitch, p.b.batch_stride, p.a.data, type, p.a.pitch, p.a.batch_stride, &kept,
                                      p.out, type, p.n, p.m * p.n, p.batch, compute, CUBLAS_GEMM_DEFAULT));
}

void multiply_matrices(const Product& p) {
  if (p.dtype == DType::f64) return multiply_with<double>(p, CUBLAS_COMPUTE_64F);
  multiply_with<float>(p, p.dtype == DType::f32 && allow_tf32() ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F);
}

}  // namespace

const MatmulKernels MatmulKernels::cuda{multiply_matrices};

}  // namespace lacuna::detail
