#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cstdint>

#include "lacuna/tensor/cuda/runtime.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw_array.h"

// What every CUDA kernel file uses: launches, element types, wide loads and reductions within a warp or block.

namespace lacuna::detail::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;
inline constexpr unsigned kWholeWarp = 0xffffffff;

struct Grid {
  /// Kernels stride over their work, so no size is limited by the grid's.
  Grid(int64_t wanted_blocks, int block_threads = kThreads, int shared = 0)
      : blocks(static_cast<unsigned>(std::clamp<int64_t>(wanted_blocks, 1, INT32_MAX))),
        threads(block_threads),
        shared_bytes(shared) {}

  static Grid of_threads(int64_t count) { return Grid(ceil_div(count, kThreads)); }

  unsigned blocks;
  int threads;
  int shared_bytes;
  unsigned layers = 1;  ///< Of so many blocks each, along y.
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) {
  if (constexpr int kWithoutAsking = 32 << 10; grid.shared_bytes > kWithoutAsking) {
    allow_shared_memory(reinterpret_cast<const void*>(kernel), grid.shared_bytes);
  }
  kernel<<<dim3(grid.blocks, grid.layers), grid.threads, grid.shared_bytes, stream()>>>(arguments...);
  check(cudaGetLastError());
}

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t thread_count() { return int64_t{gridDim.x} * blockDim.x; }

/// Sets `rest` to the quotient and returns the remainder. A 64-bit division takes five times the instructions.
__device__ inline int64_t take_digit(int64_t& rest, int64_t base) {
  const int64_t whole = rest;
  rest = ((whole | base) >> 32) == 0 ? static_cast<unsigned>(whole) / static_cast<unsigned>(base) : whole / base;
  return whole - rest * base;
}

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

/// The type in which elements of type T are computed.
template <class T>
using Compute = std::conditional_t<kIsHalf<T>, float, std::conditional_t<std::is_integral_v<T>, int64_t, T>>;

template <class To, class From>
__device__ To convert_element(From value) {
  if constexpr (kIsHalf<From> || kIsHalf<To>) {
    return convert<To>(static_cast<float>(value));
  } else {
    return convert<To>(value);
  }
}

/// Calls `body.operator()<T>()` with T the element type of a floating-point dtype.
template <class Body>
void with_float_type(DType dtype, const Body& body) {
  if (dtype == DType::f16) return body.template operator()<__half>();
  if (dtype == DType::bf16) return body.template operator()<__nv_bfloat16>();
  with_real_type(dtype, body);
}

/// Neighbouring elements that move in as few instructions as their alignment allows.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T values[kCount];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }

  template <class To>
  __device__ Pack<To, kCount> as() const {
    Pack<To, kCount> converted;
#pragma unroll
    for (int i = 0; i < kCount; ++i) converted[i] = convert_element<To>(values[i]);
    return converted;
  }
};

/// Whether a pack can be loaded from there.
inline bool is_aligned(const void* address) { return reinterpret_cast<std::uintptr_t>(address) % 16 == 0; }

template <int kCount, class T>
__device__ Pack<T, kCount> load_raw(const T* from) {
  // Copying the struct itself would load its members one by one.
  using Word = std::conditional_t<sizeof(T) * kCount % 16 == 0, uint4, Pack<T, kCount>>;
  Pack<T, kCount> pack;
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof(pack) / sizeof(Word)); ++i) {
    reinterpret_cast<Word*>(&pack)[i] = reinterpret_cast<const Word*>(from)[i];
  }
  return pack;
}

template <int kCount, class T>
__device__ Pack<Compute<T>, kCount> load_pack(const T* from) {
  return load_raw<kCount>(from).template as<Compute<T>>();
}

template <class T, class From, int kCount>
__device__ void store_pack(T* to, const Pack<From, kCount>& values) {
  using Word = std::conditional_t<sizeof(T) * kCount % 16 == 0, uint4, Pack<T, kCount>>;
  const Pack<T, kCount> pack = values.template as<T>();
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof(pack) / sizeof(Word)); ++i) {
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(&pack)[i];
  }
}

/// One element of a floating-point array whose dtype is known only at run time.
template <class To>
__device__ To load_float(const void* data, DType dtype, int64_t at) {
  if (dtype == DType::f32) return static_cast<const float*>(data)[at];
  if (dtype == DType::bf16) return static_cast<float>(static_cast<const __nv_bfloat16*>(data)[at]);
  if (dtype == DType::f16) return static_cast<float>(static_cast<const __half*>(data)[at]);
  return static_cast<To>(static_cast<const double*>(data)[at]);
}

__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

struct Plus {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

/// Ignores NaN.
struct Larger {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return fmax(a, b);
  }
};

/// Combines the values of `width` neighbouring lanes, a power of two, and gives each of them the result.
template <class T, class Merge>
__device__ T across_lanes(T value, Merge merge, int width = kWarp, unsigned lanes = kWholeWarp) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < width) value = merge(value, __shfl_xor_sync(lanes, value, distance));
  }
  return value;
}

/// Likewise for a team that is part of a warp, or the whole block. Every thread of the block must call it.
template <class T, class Merge>
__device__ T across_team(T value, Merge merge, int team) {
  value = across_lanes(value, merge, team);
  if (team <= kWarp) return value;
  __shared__ T of_warp[kWarp];
  __syncthreads();
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < team / kWarp; ++warp) value = merge(value, of_warp[warp]);
  return value;
}

__device__ inline void report_bad_index(BadIndex* report, const char* op, int64_t index, int64_t size) {
  *report = {index, size, op};
}

}  // namespace lacuna::detail::cuda
