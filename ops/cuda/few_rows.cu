// A step of decoding multiplies one row by each weight, and is bound by the time from one kernel to the next.

#include "lacuna/ops/cuda/few_rows.h"
#include "lacuna/tensor/cuda/early_launch.cuh"

namespace lacuna::detail::cuda {
namespace {

constexpr int kPack = FewRows::kPack, kBlock = 128, kInFlight = 4, kStep = kWarp * kPack;

/// A warp makes one element of the result.
template <class T>
__global__ void __launch_bounds__(kBlock) few_rows_kernel(FewRows p) {
  const int64_t column = thread_index() / kWarp, at = blockIdx.y * p.n + column;
  const int first = threadIdx.x % kWarp * kPack;
  const T *x = static_cast<const T*>(p.x) + blockIdx.y * p.x_pitch,
          *weight = static_cast<const T*>(p.weight) + min(column, p.n - 1) * p.weight_pitch;
  // The weights can be on their way to the cache while the kernel that makes x still runs.
  for (int i = first; i < min(p.k, 2 * kInFlight * kStep); i += kStep)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(weight + i));
  wait_for_earlier_kernels();
  if (column >= p.n) return;
  const float bias = p.bias == nullptr ? 0 : static_cast<float>(static_cast<const T*>(p.bias)[column]),
              addend = p.addend == nullptr ? 0 : static_cast<float>(static_cast<const T*>(p.addend)[at]);
  float total = 0;
  for (int begin = first; begin < p.k; begin += kInFlight * kStep) {
    Pack<T, kPack> left[kInFlight], right[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int from = begin + i * kStep < p.k ? begin + i * kStep : begin;
      left[i] = load_raw<kPack>(x + from), right[i] = load_raw<kPack>(weight + from);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      float sum = 0;
      for (int j = 0; j < kPack; ++j) sum += static_cast<float>(left[i][j]) * static_cast<float>(right[i][j]);
      if (begin + i * kStep < p.k) total += sum;
    }
  }
  total = across_lanes(total, Plus());
  if (first == 0) static_cast<T*>(p.out)[at] = convert_element<T>(total + bias + addend);
}

}  // namespace

void multiply(const FewRows& product) {
  Grid grid(ceil_div(product.n * kWarp, kBlock), kBlock);
  grid.layers = product.m;
  launch_early(product.dtype == DType::f16 ? few_rows_kernel<__half> : few_rows_kernel<__nv_bfloat16>, grid, product);
}

}  // namespace lacuna::detail::cuda
