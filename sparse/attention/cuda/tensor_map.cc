#include "lacuna/sparse/attention/cuda/tensor_map.h"

#include <array>

#include "lacuna/tensor/cuda/runtime.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail::cuda {

CUtensorMap tensor_map(const Heads& array, int panel_width) {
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
  const auto size = [](std::int64_t value) { return static_cast<cuuint64_t>(value); };
  // A dimension of size 1 may have any stride, but the driver wants a multiple of 16 bytes.
  const auto bytes = [&](std::int64_t stride, std::int64_t count) {
    return size(2 * (count == 1 ? array.width : stride));
  };
  const std::array sizes{size(array.width), size(array.rows), size(array.heads), size(array.batch)};
  const std::array strides{bytes(array.row_stride, array.rows), bytes(array.head_stride, array.heads),
                           bytes(array.batch_stride, array.batch)};
  const std::array<cuuint32_t, 4> box{static_cast<cuuint32_t>(panel_width), kPanelRows, 1, 1}, steps{1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), array.data, sizes.data(),
                                 strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 panel_width == 32 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "the GPU driver refused a tensor map, with code ", static_cast<int>(status));
  return map;
}

}  // namespace lacuna::detail::cuda
