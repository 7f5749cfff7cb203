#include "lacuna/tensor/cuda/tensor_map.h"

#include <array>

#include "lacuna/tensor/cuda/runtime.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail::cuda {

CUtensorMap tensor_map(void* data, std::initializer_list<cuuint64_t> sizes, std::initializer_list<cuuint64_t> strides,
                       cuuint32_t box_columns, cuuint32_t box_rows, cuuint32_t box_layers) {
  // Found at run time, so that a program starts on a machine without the driver's library.
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    require(function != nullptr, "the GPU driver is too old for tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const std::array<cuuint32_t, 5> box{box_columns, box_rows, box_layers, 1, 1}, steps{1, 1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), data, sizes.begin(),
                                 strides.begin(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 box_columns == 32 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "the GPU driver refused a tensor map, with code ", static_cast<int>(status));
  return map;
}

}  // namespace lacuna::detail::cuda
