#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_segmented_radix_sort.cuh>

#include "lacuna/ops/cuda/sort.h"
#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/ops/detail/sort_key.h"
#include "lacuna/tensor/cuda/launch.cuh"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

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

/// A radix sort is stable, which gives ties to the lower index.
void sort_rows(const Tensor& out, const Tensor& x, bool largest) {
  const int64_t rows = x.size(0), length = x.size(1), count = x.numel();
  const Tensor keys = empty({2, count}, {DType::i64, x.device()});
  const Tensor positions = empty({2, rows, length}, {DType::i32, x.device()});
  const Tensor offsets = arange(0, count + 1, length, keys.options());
  auto* key = elements<std::uint64_t>(keys);
  int* position = elements<int>(positions);
  with_compute_type(x.dtype(), [&]<class T>() {
    launch(keys_kernel<T>, Grid::of_threads(count), key + count, position + count, elements<T>(x), count, length,
           largest);
  });
  std::size_t bytes = 0;
  const auto sort = [&](void* workspace) {
    const int64_t* begins = elements<int64_t>(offsets);
    check(cub::DeviceSegmentedRadixSort::SortPairs(workspace, bytes, key + count, key, position + count, position,
                                                   count, rows, begins, begins + 1, 0, 64, stream()));
  };
  sort(nullptr);
  sort(empty({bytes}, {DType::u8, x.device()}).data_ptr());
  copy(out, view(positions, out.shape(), {length, 1}));
}

void find_best_positions(const Tensor& out, const Tensor& x, bool largest) {
  constexpr int64_t kMostAtOnce = 1 << 26;
  const int64_t length = x.size(-1), rows = x.numel() / length, step = ceil_div(kMostAtOnce, length);
  require(length <= INT32_MAX, "a GPU sorts rows of up to ", INT32_MAX, " elements, not ", length);
  for (int64_t first = 0; first < rows; first += step) {
    const auto piece = [&](const Tensor& whole) {
      return narrowed(reshaped(whole, {rows, whole.size(-1)}), 0, first, std::min(step, rows - first));
    };
    sort_rows(piece(out), piece(x), largest);
  }
}

}  // namespace

Tensor cuda::sorted_with_places(const Tensor& keys, int64_t largest) {
  const int64_t count = keys.numel();
  const Tensor places = arange(count, keys.options()), sorted = empty({2, count}, keys.options());
  auto* out = elements<std::uint64_t>(sorted);
  std::size_t bytes = 0;
  const auto sort = [&](void* workspace) {
    check(cub::DeviceRadixSort::SortPairs(workspace, bytes, elements<std::uint64_t>(keys), out,
                                          elements<std::uint64_t>(places), out + count, count, 0,
                                          std::bit_width(static_cast<std::uint64_t>(largest)), stream()));
  };
  sort(nullptr);
  sort(empty({bytes}, {DType::u8, keys.device()}).data_ptr());
  return sorted;
}

const SortKernels SortKernels::cuda{find_best_positions};

}  // namespace lacuna::detail
