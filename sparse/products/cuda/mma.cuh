#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "lacuna/tensor/cuda/launch.cuh"

// The 16-bit tensor cores of sm_80 and later.

namespace lacuna::detail::cuda {

template <class Body>
void with_half_type(DType dtype, const Body& body) {
  dtype == DType::f16 ? body.template operator()<__half>() : body.template operator()<__nv_bfloat16>();
}

/// c [16, 16] += a [16, 16] b [16, 16]. Lane 4g + t has the rows g and g + 8 of a and c, and those columns of b. Along
/// the other side it has 2t, 2t + 1, and the two that lie 8 further on.
template <class T>
__device__ void multiply_16(float* c, const std::uint32_t* a, const std::uint32_t* b) {
  using Mma = std::conditional_t<std::is_same_v<T, __half>, cute::SM80_16x8x16_F32F16F16F32_TN,
                                 cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  Mma::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0], c[1], c[2], c[3]);
  Mma::fma(c[4], c[5], c[6], c[7], a[0], a[1], a[2], a[3], b[2], b[3], c[4], c[5], c[6], c[7]);
}

}  // namespace lacuna::detail::cuda
