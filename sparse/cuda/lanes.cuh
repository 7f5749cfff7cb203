#pragma once

#include <bit>

#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail::cuda {

/// Teams of neighbouring lanes, each with a task of its own. The teams of a warp need not keep in step.
struct Lanes {
  static constexpr int kBlock = 128;

  /// The least power of two that gives each of `parts` a lane, up to a warp.
  explicit Lanes(int64_t parts) : size(static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(std::min<int64_t>(parts, kWarp))))) {}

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

}  // namespace lacuna::detail::cuda
