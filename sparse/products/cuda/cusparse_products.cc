#include <cusparse.h>

#include <map>
#include <memory>
#include <vector>

#include "lacuna/sparse/products/kernels.h"
#include "lacuna/sparse/products/sparse_product_kernels.h"
#include "lacuna/tensor/cuda/runtime.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/per_thread.h"

namespace lacuna::detail::cuda {
namespace {

void check_status(cusparseStatus_t status) {
  require(status == CUSPARSE_STATUS_SUCCESS, "cuSPARSE error: ", cusparseGetErrorString(status));
}

template <auto kDestroy>
struct Destroy {
  void operator()(auto* object) const { kDestroy(object); }
};

/// Calls one of cuSPARSE's constructors, and owns what it makes.
template <class Object, auto kDestroy, class... Parameters, class... Arguments>
auto make(cusparseStatus_t (*create)(Object**, Parameters...), Arguments... arguments) {
  Object* object = nullptr;
  check_status(create(&object, arguments...));
  return std::unique_ptr<Object, Destroy<kDestroy>>(object);
}

/// This thread's handle for the selected device.
cusparseHandle_t handle() {
  auto& handles = per_thread<std::map<int, std::unique_ptr<cusparseContext, Destroy<cusparseDestroy>>>>();
  auto& owner = handles[current_device()];
  if (owner == nullptr) owner = make<cusparseContext, cusparseDestroy>(cusparseCreate);
  check_status(cusparseSetStream(owner.get(), stream()));
  return owner.get();
}

template <class T>
void multiply_members(const SparseProduct& problem, cudaDataType type) {
  const ProductArrays<T> p{problem};
  const Entries& entries = p.entries;
  const T one = 1, zero = 0;
  constexpr auto kAsItIs = CUSPARSE_OPERATION_NON_TRANSPOSE;
  for (int64_t member = 0; member < p.batch; ++member) {
    const auto dense = [&](int64_t rows, T* data) {
      return make<cusparseDnMatDescr, cusparseDestroyDnMat>(cusparseCreateDnMat, rows, p.width, p.width, data, type,
                                                            CUSPARSE_ORDER_ROW);
    };
    const auto by_row = dense(entries.height, p.by_row(member, 0)),
               by_column = dense(entries.width, p.by_column(member, 0));
    const auto sparse = make<cusparseSpMatDescr, cusparseDestroySpMat>(
        cusparseCreateCsr, entries.height, entries.width, entries.nnz, problem.narrow_offsets,
        const_cast<int32_t*>(entries.columns), p.values(member), CUSPARSE_INDEX_32I, CUSPARSE_INDEX_32I,
        CUSPARSE_INDEX_BASE_ZERO, type);
    const auto run = [&](auto find_size, auto multiply, auto... arguments) {
      std::size_t bytes = 0;
      check_status(find_size(handle(), arguments..., &bytes));
      check_status(multiply(handle(), arguments..., Buffer({bytes}, DType::u8, device()).data_ptr()));
    };
    if (problem.product == PatternProduct::spmm) {
      run(cusparseSpMM_bufferSize, cusparseSpMM, kAsItIs, kAsItIs, &one, sparse.get(), by_column.get(), &zero,
          by_row.get(), type, CUSPARSE_SPMM_CSR_ALG2);
    } else {
      run(cusparseSDDMM_bufferSize, cusparseSDDMM, kAsItIs, CUSPARSE_OPERATION_TRANSPOSE, &one, by_row.get(),
          by_column.get(), &zero, sparse.get(), type, CUSPARSE_SDDMM_ALG_DEFAULT);
    }
  }
}

}  // namespace

void multiply_with_cusparse(const SparseProduct& problem) {
  if (problem.dtype == DType::f64)
    multiply_members<double>(problem, CUDA_R_64F);
  else
    multiply_members<float>(problem, CUDA_R_32F);
}

std::optional<WholeProduct> multiply_with_cusparse(const NarrowCsr& a, const NarrowCsr& b) {
  const DType dtype = a.values.dtype();
  const cudaDataType type = dtype == DType::f64 ? CUDA_R_64F : CUDA_R_32F;
  const auto describe = [&](const NarrowCsr& x) {
    return make<cusparseSpMatDescr, cusparseDestroySpMat>(cusparseCreateCsr, x.offsets.numel() - 1, x.width,
                                                          x.columns.numel(), x.offsets.data_ptr(), x.columns.data_ptr(),
                                                          x.values.data_ptr(), CUSPARSE_INDEX_32I, CUSPARSE_INDEX_32I,
                                                          CUSPARSE_INDEX_BASE_ZERO, type);
  };
  const auto list = [](int64_t count, DType of) { return Buffer({count}, of, device()); };
  WholeProduct c{list(a.offsets.numel(), DType::i32), list(0, DType::i32), list(0, dtype)};
  const auto left = describe(a), right = describe(b), product = describe({c.offsets, c.columns, c.values, b.width});
  const auto work = make<cusparseSpGEMMDescr, cusparseSpGEMM_destroyDescr>(cusparseSpGEMM_createDescr);
  const auto call = [&](auto stage, auto... workspace) {
    return with_real_type(dtype, [&]<class T>() {
      const T one = 1, zero = 0;
      return stage(handle(), CUSPARSE_OPERATION_NON_TRANSPOSE, CUSPARSE_OPERATION_NON_TRANSPOSE, &one, left.get(),
                   right.get(), &zero, product.get(), type, CUSPARSE_SPGEMM_DEFAULT, work.get(), workspace...);
    });
  };
  std::vector<Buffer> workspaces;
  for (const auto stage : {cusparseSpGEMM_workEstimation, cusparseSpGEMM_compute}) {
    std::size_t bytes = 0;
    cusparseStatus_t status = call(stage, &bytes, nullptr);
    if (status == CUSPARSE_STATUS_SUCCESS)
      status = call(stage, &bytes, workspaces.emplace_back(Shape(bytes), DType::u8, device()).data_ptr());
    if (status == CUSPARSE_STATUS_INSUFFICIENT_RESOURCES) return {};
    check_status(status);
  }
  int64_t rows = 0, columns = 0, nnz = 0;
  check_status(cusparseSpMatGetSize(product.get(), &rows, &columns, &nnz));
  c.columns = list(nnz, DType::i32), c.values = list(nnz, dtype);
  check_status(cusparseCsrSetPointers(product.get(), c.offsets.data_ptr(), c.columns.data_ptr(), c.values.data_ptr()));
  check_status(call(cusparseSpGEMM_copy));
  return c;
}

}  // namespace lacuna::detail::cuda
