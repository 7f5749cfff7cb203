// The best few elements of each row. Ties go to the lower position.

#include <cub/block/block_scan.cuh>

#include "lacuna/ops/cuda/sort.h"
#include "lacuna/ops/detail/sort_key.h"
#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail::cuda {
namespace {

/// Each row is cut into `parts` of nearly one length, which the kernels take as their rows.
struct Parts {
  /// Where one begins in its row.
  __device__ int begin(int64_t part) const { return static_cast<int>(length * (part % parts) / parts); }
  __device__ int size(int64_t part) const {
    return static_cast<int>(length * (part % parts + 1) / parts) - begin(part);
  }
  __device__ int64_t offset(int64_t part) const { return part / parts * length + begin(part); }

  int64_t count, length, parts;
};

/// A warp takes a row, and lane i keeps the element that ranks i-th so far. Few elements beat the k-th.
template <class T>
__global__ void insert_kernel(int64_t* out, const T* x, Parts rows, int k, bool largest) {
  using Key = SortKey<T>;
  constexpr int kLoads = 8;
  const int lane = threadIdx.x % kWarp;
  for (int64_t row = thread_index() / kWarp; row < rows.count; row += thread_count() / kWarp) {
    const T* own = x + rows.offset(row);
    const int length = rows.size(row);
    Key best = ~Key{0}, bar = best;
    int position = -1;
    for (int64_t first = 0; first < length; first += kLoads * kWarp) {
      Key keys[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int64_t at = first + i * kWarp + lane;
        keys[i] = at < length ? sort_key(own[at], largest) : ~Key{0};
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const bool fills = first == 0 && i == 0 && lane < k;
        for (unsigned waiting = __ballot_sync(kWholeWarp, keys[i] < bar || fills); waiting != 0;) {
          const int from = __ffs(waiting) - 1;
          const Key key = __shfl_sync(kWholeWarp, keys[i], from), key_before = __shfl_up_sync(kWholeWarp, best, 1);
          const int position_before = __shfl_up_sync(kWholeWarp, position, 1);
          const int place = __popc(__ballot_sync(kWholeWarp, best <= key && position >= 0));
          if (lane > place) best = key_before, position = position_before;
          if (lane == place) best = key, position = static_cast<int>(first) + i * kWarp + from;
          bar = __shfl_sync(kWholeWarp, best, k - 1);
          waiting = __ballot_sync(kWholeWarp, (keys[i] < bar || fills) && lane > from);
        }
      }
    }
    if (lane < k) out[row * k + lane] = rows.begin(row) + position;
  }
}

/// A block takes a row. It finds the k-th key a byte at a time, collects the elements up to that one, and ranks them.
template <class T>
__global__ void select_kernel(int64_t* out, const T* x, Parts rows, int k, bool largest) {
  using Key = SortKey<T>;
  using Scan = cub::BlockScan<int, kThreads>;
  static_assert(kThreads == 256);
  __shared__ Scan::TempStorage scan;
  __shared__ int counts[kThreads], positions[kMostPicked], digit, still_wanted, found;
  __shared__ Key keys[kMostPicked];
  for (int64_t row = blockIdx.x; row < rows.count; row += gridDim.x) {
    const T* own = x + rows.offset(row);
    const int length = rows.size(row), begin = rows.begin(row);
    Key bar = 0, known = 0;
    int ties = k;
    for (int shift = 8 * sizeof(Key) - 8; shift >= 0; shift -= 8) {
      counts[threadIdx.x] = 0;
      __syncthreads();
      for (int64_t at = threadIdx.x; at < length; at += kThreads) {
        const Key key = sort_key(own[at], largest);
        if ((key & known) == bar) atomicAdd(counts + (key >> shift & 255), 1);
      }
      __syncthreads();
      int before = 0;
      Scan(scan).ExclusiveSum(counts[threadIdx.x], before);
      if (before < ties && ties <= before + counts[threadIdx.x])
        digit = threadIdx.x, still_wanted = ties - before, found = 0;
      __syncthreads();
      bar |= static_cast<Key>(digit) << shift, known |= Key{255} << shift, ties = still_wanted;
    }
    for (int64_t first = 0, tied = 0; first < length; first += kThreads) {
      const int64_t at = first + threadIdx.x;
      const Key key = at < length ? sort_key(own[at], largest) : ~Key{0};
      const bool is_tied = at < length && key == bar;
      const int count = __syncthreads_count(is_tied);
      int before = 0;
      if (tied < ties && tied + count > ties) Scan(scan).ExclusiveSum(is_tied ? 1 : 0, before);
      if (key < bar || (is_tied && tied + before < ties)) {
        const int place = atomicAdd(&found, 1);
        keys[place] = key, positions[place] = static_cast<int>(at);
      }
      tied += count;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < k; i += kThreads) {
      int rank = 0;
      for (int j = 0; j < k; ++j) rank += keys[j] < keys[i] || (keys[j] == keys[i] && positions[j] < positions[i]);
      out[row * k + rank] = begin + positions[i];
    }
  }
}

}  // namespace

void pick_best(const RawArray& out, const RawArray& x, int64_t parts, bool largest) {
  const Parts rows{x.numel() / x.size(-1) * parts, x.size(-1), parts};
  const auto k = static_cast<int>(out.numel() / rows.count);
  // One warp is slow to read a long row, which shows unless there are many.
  const bool by_warps = k <= kWarp && (rows.length / parts <= 4096 || rows.count >= 1024);
  with_compute_type(x.dtype(), [&]<class T>() {
    launch(by_warps ? insert_kernel<T> : select_kernel<T>,
           by_warps ? Grid::of_threads(rows.count * kWarp) : Grid(rows.count), elements<int64_t>(out), elements<T>(x),
           rows, k, largest);
  });
}

}  // namespace lacuna::detail::cuda
