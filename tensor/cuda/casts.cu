#include "lacuna/tensor/cuda/launch.cuh"
#include "lacuna/tensor/detail/cast_kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

__global__ void cast_kernel(const Cast* casts) {
  constexpr int kStep = kThreads * Cast::kPack, kTurns = Cast::kLongest / kStep;
  const Cast cast = casts[blockIdx.x];
  const int first = threadIdx.x * Cast::kPack;
  Pack<float, Cast::kPack> packs[kTurns];
#pragma unroll
  for (int i = 0; i < kTurns; ++i) packs[i] = load_raw<Cast::kPack>(cast.from + (first + i * kStep) % cast.count);
#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    if (first + i * kStep >= cast.count) return;
    if (cast.dtype == DType::f16)
      store_pack(reinterpret_cast<__half*>(cast.to + first + i * kStep), packs[i]);
    else
      store_pack(reinterpret_cast<__nv_bfloat16*>(cast.to + first + i * kStep), packs[i]);
  }
}

}  // namespace

const CastKernels CastKernels::cuda{[](const Cast* casts, int64_t count) { launch(cast_kernel, Grid(count), casts); }};

}  // namespace lacuna::detail
