#include "lacuna/sparse/cuda/lanes.cuh"
#include "lacuna/sparse/cuda/listed_products.h"
#include "lacuna/sparse/detail/quadtree_tasks.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class T>
struct Warp {
  template <class Body>
  __device__ static void for_each(int64_t count, const Body& body) {
    for (int64_t i = threadIdx.x % kWarp; i < count; i += kWarp) body(i);
    __syncwarp();
  }
  __device__ static T sum(T x) { return across_lanes(x, Plus()); }
  __device__ static T max(T x) { return across_lanes(x, Larger()); }
  __device__ static int64_t min(int64_t x) {
    return across_lanes(x, [](int64_t a, int64_t b) { return a < b ? a : b; });
  }
  __device__ static void add(T* place, T x) { atomicAdd(place, x); }

  __device__ bool has(int64_t index, int64_t size, const char* op) const {
    if (index < 0 || index >= size) report_bad_index(report, op, index, size);
    return index >= 0 && index < size;
  }

  __device__ static T dot(const T* a, const T* b, int64_t width) {
    constexpr int kPack = kPerLane<T>;
    const bool in_packs = (reinterpret_cast<std::uintptr_t>(a) | reinterpret_cast<std::uintptr_t>(b)) % 16 == 0;
    T total = 0;
    int d = 0;
#pragma unroll 4
    for (; in_packs && d + kPack <= width; d += kPack) {
      const Pack<T, kPack> x = load_raw<kPack>(a + d), y = load_raw<kPack>(b + d);
      for (int i = 0; i < kPack; ++i) total += x[i] * y[i];
    }
    for (; d < width; ++d) total += a[d] * b[d];
    return total;
  }

  __device__ static void add_scaled(T* out, T factor, const T* row, int64_t width) {
    for (int d = threadIdx.x % kWarp; d < width; d += kWarp) atomicAdd(out + d, factor * row[d]);
  }

  /// Each lane looks up one row and its weight, and then hands them round.
  template <class Weight, class Row>
  __device__ static void weighted_sum(T* out, int64_t width, int64_t count, const Weight& weight, const Row& row) {
    const int lane = threadIdx.x % kWarp;
    for (int64_t d = lane; d - lane < width; d += kWarp) {
      T total = 0;
      for (int64_t first = 0; first < count; first += kWarp) {
        const int64_t own = ::min(first + lane, count - 1);
        const T own_weight = weight(own);
        const auto own_row = reinterpret_cast<std::uintptr_t>(row(own));
#pragma unroll 8
        for (int i = 0; i < ::min(count - first, int64_t{kWarp}); ++i) {
          const T factor = __shfl_sync(kWholeWarp, own_weight, i);
          const auto* values = reinterpret_cast<const T*>(__shfl_sync(kWholeWarp, own_row, i));
          if (d < width) total += factor * values[d];
        }
      }
      if (d < width) out[d] = total;
    }
  }

  BadIndex* report;
};

/// Neighbouring warps take neighbouring queries of one head, which mostly read the same keys. To be repeatable, tasks
/// that add to their keys' rows go in order, a head to a warp.
struct Queries {
  Queries(int64_t batch, int64_t query_count, int64_t head_count, bool scatters)
      : heads(head_count),
        together(scatters && is_deterministic() ? query_count : 1),
        parts(query_count / together),
        tasks(batch * heads * parts) {}

  template <class Body>
  __device__ void for_each(const Body& body) const {
    warps.for_tasks(tasks, [&](int64_t batch) {
      const int64_t first = take_digit(batch, parts), head = take_digit(batch, heads);
      for (int64_t i = 0; i < together; ++i) body(batch, first + i, head);
    });
  }

  Lanes warps{kWarp};
  int64_t heads, together, parts, tasks;
};

template <class T>
__global__ void listed_kernel(const __grid_constant__ ListedProduct p, Queries queries, Warp<T> warp) {
  queries.for_each(
      [&](int64_t batch, int64_t query, int64_t head) { multiply_listed<T>(p, warp, batch, query, head); });
}

template <class T, bool kBackward>
__global__ void level_kernel(const __grid_constant__ QuadTreeProblem p, Queries queries) {
  queries.for_each([&](int64_t batch, int64_t query, int64_t head) {
    const QuadTreeTask<T, Warp<T>> task(p, {}, batch, query, head);
    kBackward ? task.backward() : task.forward();
  });
}

void multiply_lists(const ListedProduct& p) {
  if (multiply_listed_in_packs(p)) return;
  const Queries queries(p.batch, p.query_count, p.heads, p.result == ListedProduct::Result::table);
  with_real_type(p.dtype, [&]<class T>() {
    launch(listed_kernel<T>, queries.warps.grid(queries.tasks), p, queries, Warp<T>{bad_index_report()});
  });
}

template <bool kBackward>
void run_level(const QuadTreeProblem& p) {
  const Queries queries(p.batch, p.query_grid.rows * p.query_grid.columns, p.heads, kBackward);
  with_real_type(p.dtype,
                 [&]<class T>() { launch(level_kernel<T, kBackward>, queries.warps.grid(queries.tasks), p, queries); });
}

}  // namespace

const QuadTreeKernels QuadTreeKernels::cuda{multiply_lists, run_level<false>, run_level<true>};

}  // namespace lacuna::detail
