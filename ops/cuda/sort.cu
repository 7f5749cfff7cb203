#include <bit>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "lacuna/ops/cuda/sort.cuh"
#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/ops/detail/sort_kernels.h"
#include "lacuna/tensor/detail/tensor_kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// Rows as their sort keys. Float64 and whole numbers share one type, which halves the sorts that must be compiled.
template <class Key>
struct Keys {
  __device__ Key operator[](int64_t at) const {
    if constexpr (sizeof(Key) == 4) {
      return sort_key(static_cast<const float*>(data)[at], largest);
    } else {
      const int64_t bits = static_cast<const int64_t*>(data)[at];
      return are_whole ? sort_key(bits, largest) : sort_key(std::bit_cast<double>(bits), largest);
    }
  }

  const void* data;
  int64_t rows, length;
  bool are_whole, largest;
};

// Radix sorts are stable, which gives ties to the lower index.

/// A block sorts a row in its registers.
template <class Key, int kBlock, int kItems>
__global__ void __launch_bounds__(kBlock) short_rows_kernel(int64_t* out, int64_t k, Keys<Key> x) {
  using Sort = cub::BlockRadixSort<Key, kBlock, kItems, std::uint16_t>;
  __shared__ typename Sort::TempStorage memory;
  for (int64_t row = blockIdx.x; row < x.rows; row += gridDim.x, __syncthreads()) {
    Key keys[kItems];
    std::uint16_t positions[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      positions[i] = threadIdx.x * kItems + i;
      keys[i] = positions[i] < x.length ? x[row * x.length + positions[i]] : ~Key{0};
    }
    Sort(memory).SortBlockedToStriped(keys, positions);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (const int at = i * kBlock + threadIdx.x; at < k) out[row * k + at] = positions[i];
    }
  }
}

/// Returns false if the rows do not fit a block's shared memory.
template <class Key, int kBlock = kWarp, int kItems = 4>
bool sort_short_rows(int64_t* out, int64_t k, const Keys<Key>& x) {
  constexpr int kMostItems = 16, kMostBytes = 32 << 10;
  if constexpr (kBlock * kItems * sizeof(Key) > kMostBytes) {
    return false;
  } else {
    if (x.length > kBlock * kItems)
      return sort_short_rows < Key, kItems<kMostItems ? kBlock : 2 * kBlock, kMostItems>(out, k, x);
    launch(short_rows_kernel<Key, kBlock, kItems>, Grid(x.rows, kBlock), out, k, x);
    return true;
  }
}

template <class Key, class Place>
__global__ void keys_kernel(Key* keys, Place* places, Keys<Key> x) {
  for (int64_t i = thread_index(); i < x.rows * x.length; i += thread_count()) keys[i] = x[i], places[i] = i;
}

template <class Key, class Place>
__global__ void row_numbers_kernel(Key* rows, const Place* places, int64_t count, Key length) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) rows[i] = places[i] / length;
}

template <class Place>
__global__ void best_kernel(int64_t* out, const Place* places, int64_t count, int64_t k, int64_t length) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) {
    int64_t row = i;
    const int64_t rank = take_digit(row, k);
    out[i] = places[row * length + rank] - row * length;
  }
}

/// Looks only at the bits that `largest` has.
template <class Key, class Place>
void sort_pairs(Key* sorted, Place* moved, const Key* keys, const Place* places, int64_t count, Key largest) {
  with_workspace([&](void* workspace, std::size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(workspace, bytes, keys, sorted, places, moved, count, 0,
                                           static_cast<int>(std::bit_width(largest | 1)), stream());
  });
}

/// Sorts all the elements together, and then by their rows.
template <class Key>
void sort_long_rows(int64_t* out, int64_t k, const Keys<Key>& x) {
  using Place = std::make_signed_t<Key>;
  const int64_t count = x.rows * x.length;
  const Buffer memory({4, count}, dtype_of<Place>(), device());
  Key *keys = elements<Key>(memory), *sorted = keys + count;
  Place *places = elements<Place>(memory) + 2 * count, *moved = places + count;
  launch(keys_kernel<Key, Place>, Grid::of_threads(count / 4), keys, places, x);
  sort_pairs(sorted, moved, keys, places, count, ~Key{0});
  if (x.rows > 1) {
    std::swap(places, moved);
    launch(row_numbers_kernel<Key, Place>, Grid::of_threads(count / 4), keys, places, count,
           static_cast<Key>(x.length));
    sort_pairs(sorted, moved, keys, places, count, static_cast<Key>(x.rows - 1));
  }
  launch(best_kernel<Place>, Grid::of_threads(x.rows * k / 4), out, moved, x.rows * k, k, x.length);
}

template <class Key>
void sort_rows(const RawArray& out, const RawArray& x, bool largest) {
  constexpr int64_t kMostAtOnce = 1 << 26;
  const int64_t length = x.size(-1), k = out.size(-1), rows = x.numel() / length,
                step = std::max<int64_t>(1, kMostAtOnce / length);
  for (int64_t first = 0; first < rows; first += step) {
    const Keys<Key> keys{elements<Key>(x) + first * length, std::min(step, rows - first), length,
                         x.dtype() == DType::i64, largest};
    int64_t* positions = elements<int64_t>(out) + first * k;
    if (!sort_short_rows(positions, k, keys)) sort_long_rows(positions, k, keys);
  }
}

/// Up to so many of the best elements of a row can be picked without sorting it.
constexpr int kMostPicked = 2048;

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

/// It cuts each row into `parts`, and writes the best of each, as positions in the row.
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

void find_best_positions(const RawArray& out, const RawArray& x, bool largest) {
  constexpr int64_t kEnoughRows = 4096, kShortestPart = 4096, kLeastParts = 4;
  const int64_t length = x.size(-1), k = out.size(-1), rows = x.numel() / length;
  if (k > kMostPicked || (k > kWarp && 4 * k > length))
    return x.dtype() == DType::f32 ? sort_rows<uint32_t>(out, x, largest) : sort_rows<uint64_t>(out, x, largest);
  const int64_t parts = std::min(kEnoughRows / rows, length / std::max(kShortestPart, 64 * k));
  if (parts < kLeastParts) return pick_best(out, x, 1, largest);

  // A few long rows would leave most of the GPU idle, so the best of their parts meet in a second round.
  const Buffer places({rows, parts * k}, DType::i64, device()), values({rows, parts * k}, x.dtype(), device()),
      winners({rows, k}, DType::i64, device());
  const auto gather = [rows](const RawArray& to, const RawArray& from, const RawArray& index) {
    IndexKernels::cuda.gather({"topk", from.data_ptr(), to.data_ptr(), elements<int64_t>(index), false, rows,
                               from.size(-1), to.size(-1), 1, to.dtype()});
  };
  pick_best(places, x, parts, largest);
  gather(values, x, places);
  find_best_positions(winners, values, largest);
  gather(out, places, winners);
}

}  // namespace

Buffer cuda::sort_keys(int64_t* places, const RawArray& keys, int64_t largest) {
  const Buffer numbers({keys.numel()}, DType::i64, device()), sorted({keys.numel()}, DType::i64, device());
  if (keys.numel() > 0) TensorKernels::cuda.count(numbers, 0, 1);
  sort_pairs<uint64_t>(elements<uint64_t>(sorted), places, elements<uint64_t>(keys), elements<int64_t>(numbers),
                       keys.numel(), largest);
  return sorted;
}

const SortKernels SortKernels::cuda{find_best_positions};

}  // namespace lacuna::detail
