#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_segmented_radix_sort.cuh>

#include "lacuna/ops/cuda/sort.h"
#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/ops/detail/sort_key.h"
#include "lacuna/tensor/cuda/launch.cuh"
#include "lacuna/tensor/detail/tensor_kernels.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class T>
__global__ void keys_kernel(std::uint64_t* keys, int* positions, const T* x, int64_t count, int64_t length,
                            bool largest) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) {
    keys[i] = sort_key(x[i], largest);
    positions[i] = static_cast<int>(i % length);
  }
}

__global__ void best_kernel(int64_t* out, const int* positions, int64_t count, int64_t k, int64_t length) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) out[i] = positions[i / k * length + i % k];
}

Buffer multiples(int64_t count, int64_t step) {
  const Buffer numbers({count}, DType::i64, device());
  if (count > 0) TensorKernels::cuda.count(numbers, 0, step);
  return numbers;
}

/// Calls one of CUB's functions twice: for the size of its workspace, and with one.
template <class Call>
void with_workspace(const Call& call) {
  std::size_t bytes = 0;
  check(call(nullptr, bytes));
  check(call(Buffer({bytes}, DType::u8, device()).data_ptr(), bytes));
}

/// A radix sort is stable, which gives ties to the lower index.
template <class T>
void sort_rows(int64_t* out, int64_t k, const T* x, int64_t rows, int64_t length, bool largest) {
  const int64_t count = rows * length;
  const Buffer keys({2, count}, DType::i64, device()), positions({2, count}, DType::i32, device()),
      offsets = multiples(rows + 1, length);
  auto* key = elements<std::uint64_t>(keys);
  int* position = elements<int>(positions);
  launch(keys_kernel<T>, Grid::of_threads(count), key + count, position + count, x, count, length, largest);
  with_workspace([&](void* workspace, std::size_t& bytes) {
    const int64_t* begins = elements<int64_t>(offsets);
    return cub::DeviceSegmentedRadixSort::SortPairs(workspace, bytes, key + count, key, position + count, position,
                                                    count, rows, begins, begins + 1, 0, 64, stream());
  });
  launch(best_kernel, Grid::of_threads(rows * k), out, position, rows * k, k, length);
}

void find_best_positions(const RawArray& out, const RawArray& x, bool largest) {
  constexpr int64_t kMostAtOnce = 1 << 26;
  const int64_t length = x.size(-1), k = out.size(-1), rows = x.numel() / length, step = ceil_div(kMostAtOnce, length);
  with_compute_type(x.dtype(), [&]<class T>() {
    if (k <= kMostPicked) return pick_best(out, x, largest);
    for (int64_t first = 0; first < rows; first += step) {
      sort_rows(elements<int64_t>(out) + first * k, k, elements<T>(x) + first * length, std::min(step, rows - first),
                length, largest);
    }
  });
}

}  // namespace

Buffer cuda::sort_keys(int64_t* places, const RawArray& keys, int64_t largest) {
  const Buffer numbers = multiples(keys.numel(), 1), sorted({keys.numel()}, DType::i64, device());
  const auto bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(largest) | 1));
  with_workspace([&](void* workspace, std::size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(workspace, bytes, elements<std::uint64_t>(keys),
                                           elements<std::uint64_t>(sorted), elements<int64_t>(numbers), places,
                                           keys.numel(), 0, bits, stream());
  });
  return sorted;
}

const SortKernels SortKernels::cuda{find_best_positions};

}  // namespace lacuna::detail
