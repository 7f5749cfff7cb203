#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "lacuna/tensor/cuda/launch.cuh"

// The 16-bit tensor cores of sm_80 and later.

namespace lacuna::detail::cuda {

template <class Body>
void with_half_type(DType dtype, const Body& body) {
  dtype == DType::f16 ? body.template operator()<__half>() : body.template operator()<__nv_bfloat16>();
}

template <class T>
__device__ uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

/// Reads four matrices of 8 by 8 from shared memory, and may transpose each. Every lane names one of their rows.
template <bool kTurned>
__device__ void load_square(uint32_t (&to)[4], const uint4& row) {
  using Load = std::conditional_t<kTurned, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Load::copy(reinterpret_cast<const cute::uint128_t&>(row), to[0], to[1], to[2], to[3]);
}

/// c [16, 16] += a [16, 16] b [16, 16]. Lane 4g + t has the rows g and g + 8 of a and c, and those columns of b. Along
/// the other side it has 2t, 2t + 1, and the two that lie 8 further on.
template <class T>
__device__ void multiply_16(float* c, const uint32_t* a, const uint32_t* b) {
  using Mma = std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                 cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  Mma::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]);
  Mma::fma(c[4], c[5], c[6], c[7], a[0], a[1], a[2], a[3], b[2], b[3], c[4], c[5], c[6], c[7]);
}

}  // namespace lacuna::detail::cuda
