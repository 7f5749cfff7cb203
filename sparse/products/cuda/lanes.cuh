#pragma once

#include <bit>

#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail::cuda {

/// The elements of a 16-byte load.
template <class T>
inline constexpr int kPerLane = 16 / sizeof(T);
/// The entries whose rows a team loads before it uses any.
inline constexpr int kInFlight = 8;

/// Adds atomically, which on Hopper is one instruction for float32.
template <class Real>
__device__ void add_pack(Real* to, const Pack<Real, 4>& values) {
#if __CUDA_ARCH__ >= 900
  if constexpr (sizeof(Real) == 4) {
    atomicAdd(reinterpret_cast<float4*>(to), float4{values[0], values[1], values[2], values[3]});
  } else
#endif
    for (int i = 0; i < 4; ++i) atomicAdd(to + i, values[i]);
}

/// Teams of neighbouring lanes, each with a task of its own. The teams of a warp need not keep in step.
struct Lanes {
  static constexpr int kBlock = 128;

  /// The least power of two that gives each of `parts` a lane, up to a warp.
  explicit Lanes(int64_t parts)
      : size(static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::min<int64_t>(parts, kWarp))))) {}

  Grid grid(int64_t tasks) const { return Grid(ceil_div(tasks * size, kBlock), kBlock); }

  template <class Body>
  __device__ void for_tasks(int64_t tasks, const Body& body) const {
    const int shift = __ffs(size) - 1;
    for (int64_t task = thread_index() >> shift; task < tasks; task += thread_count() >> shift) body(task);
  }

  __device__ int lane() const { return threadIdx.x & (size - 1); }
  __device__ unsigned mask() const { return (kWholeWarp >> (kWarp - size)) << (threadIdx.x % kWarp & ~(size - 1)); }

  template <class T, class Merge>
  __device__ T combine(T value, Merge merge) const {
    return across_lanes(value, merge, size, mask());
  }

  int size;
};

/// A team of at least kSlots lanes, cut into that many slots, each for the scalar work of one entry.
/// Shuffles are cheaper if all the teams of a warp keep in step.
template <int kSlots, bool kInStep = false>
struct Slots : Lanes {
  __device__ unsigned mask() const { return kInStep ? kWholeWarp : Lanes::mask(); }
  template <class T, class Merge>
  __device__ T combine(T value, Merge merge) const {
    return across_lanes(value, merge, size, mask());
  }

  __device__ int spacing() const { return size / kSlots; }
  __device__ int slot() const { return lane() >> (__ffs(spacing()) - 1); }
  __device__ bool leads_slot() const { return (threadIdx.x & (spacing() - 1)) == 0; }

  template <class T>
  __device__ T from_slot(T value, int slot) const {
    return __shfl_sync(mask(), value, slot * spacing(), size);
  }

  template <class T, class Merge>
  __device__ T combine_slots(T value, Merge merge) const {
#pragma unroll
    for (int apart = kSlots / 2; apart > 0; apart /= 2)
      value = merge(value, __shfl_xor_sync(mask(), value, apart * spacing()));
    return value;
  }

  /// Adds up each of the values across the team, and returns the total of this slot's. Each of the first steps halves
  /// the values that a lane holds, so the whole takes a third of the shuffles of separate sums.
  template <class T>
  __device__ T sum_for_slot(T (&values)[kSlots]) const {
#pragma unroll
    for (int held = kSlots / 2; held > 0; held /= 2) {
      const bool is_upper = (threadIdx.x & held * spacing()) != 0;
#pragma unroll
      for (int i = 0; i < held; ++i) {
        values[i] = (is_upper ? values[held + i] : values[i]) +
                    __shfl_xor_sync(mask(), is_upper ? values[i] : values[held + i], held * spacing());
      }
    }
    for (int apart = spacing() / 2; apart > 0; apart /= 2) values[0] += __shfl_xor_sync(mask(), values[0], apart);
    return values[0];
  }
};

}  // namespace lacuna::detail::cuda
