// The peer for sddmm and spmm.

#include <cusparse.h>

#include "benchmarks/gpu.h"

namespace lacuna::benchmarks {
namespace {

void check(cusparseStatus_t status) {
  if (status != CUSPARSE_STATUS_SUCCESS) throw Error(cusparseGetErrorString(status));
}

/// Preprocessing is kept in the descriptors and the buffer, so each algorithm has its own.
struct Operands {
  Operands(const CsrTensor& sparse, const Tensor& a, const Tensor& b)
      : tensors{to(sparse.pattern().row_offsets(), {DType::i32, a.device()}),
                to(sparse.pattern().columns(), {DType::i32, a.device()}), sparse.values(), a, b} {
    check(cusparseCreate(&library));
    check(cusparseCreateCsr(&matrix, a.size(0), b.size(0), sparse.nnz(), tensors[0].data_ptr(), tensors[1].data_ptr(),
                            tensors[2].data_ptr(), CUSPARSE_INDEX_32I, CUSPARSE_INDEX_32I, CUSPARSE_INDEX_BASE_ZERO,
                            CUDA_R_32F));
    for (const auto& [descriptor, x] : {std::pair(&by_row, a), std::pair(&by_column, b)}) {
      check(cusparseCreateDnMat(descriptor, x.size(0), x.size(1), x.size(1), x.data_ptr(), CUDA_R_32F,
                                CUSPARSE_ORDER_ROW));
    }
  }
  Operands(const Operands&) = delete;
  Operands& operator=(const Operands&) = delete;
  ~Operands() {
    cusparseDestroyDnMat(by_row);
    cusparseDestroyDnMat(by_column);
    cusparseDestroySpMat(matrix);
    cusparseDestroy(library);
  }

  cusparseHandle_t handle() const {
    check(cusparseSetStream(library, cuda_stream(Device::cuda())));
    return library;
  }

  std::vector<Tensor> tensors;
  cusparseHandle_t library = nullptr;
  cusparseSpMatDescr_t matrix = nullptr;
  cusparseDnMatDescr_t by_row = nullptr, by_column = nullptr;
};

}  // namespace

std::vector<std::function<void()>> cusparse_calls(bool is_sddmm, const CsrTensor& sparse, const Tensor& a,
                                                  const Tensor& b) {
  static constexpr float kOne = 1, kZero = 0;
  constexpr auto kAsItIs = CUSPARSE_OPERATION_NON_TRANSPOSE;
  std::vector<std::function<void()>> calls;
  const auto add = [&](const std::shared_ptr<Operands>& on, auto find_size, auto preprocess, auto multiply,
                       auto... arguments) {
    std::size_t bytes = 0;
    if (find_size(on->handle(), arguments..., &bytes) == CUSPARSE_STATUS_NOT_SUPPORTED) return;
    const Tensor buffer = empty({bytes}, {DType::u8, a.device()});
    check(preprocess(on->handle(), arguments..., buffer.data_ptr()));
    calls.emplace_back([=] { check(multiply(on->handle(), arguments..., buffer.data_ptr())); });
  };
  if (is_sddmm) {
    const auto on = std::make_shared<Operands>(sparse, a, b);
    add(on, cusparseSDDMM_bufferSize, cusparseSDDMM_preprocess, cusparseSDDMM, kAsItIs, CUSPARSE_OPERATION_TRANSPOSE,
        &kOne, on->by_row, on->by_column, &kZero, on->matrix, CUDA_R_32F, CUSPARSE_SDDMM_ALG_DEFAULT);
    return calls;
  }
  for (const cusparseSpMMAlg_t algorithm : {CUSPARSE_SPMM_CSR_ALG1, CUSPARSE_SPMM_CSR_ALG2, CUSPARSE_SPMM_CSR_ALG3}) {
    const auto on = std::make_shared<Operands>(sparse, a, b);
    add(on, cusparseSpMM_bufferSize, cusparseSpMM_preprocess, cusparseSpMM, kAsItIs, kAsItIs, &kOne, on->matrix,
        on->by_column, &kZero, on->by_row, CUDA_R_32F, algorithm);
  }
  return calls;
}

}  // namespace lacuna::benchmarks
