#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "lacuna/sparse/detail/row_plan.h"
#include "lacuna/tensor/cuda/launch.cuh"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// How many of the sorted values are below `limit`.
template <class T>
__device__ int64_t count_below(const T* sorted, int64_t count, int64_t limit) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = (low + count) / 2;
    if (static_cast<int64_t>(sorted[middle]) < limit)
      low = middle + 1;
    else
      count = middle;
  }
  return low;
}

struct Source {
  const int64_t* offsets;
  const std::int32_t* columns;
  int64_t rows, nnz, height, width;

  __device__ int64_t row_of(int64_t entry) const { return count_below(offsets, rows, entry + 1) - 1; }
};

__global__ void keys_kernel(std::uint64_t* keys, Source source) {
  for (int64_t entry = thread_index(); entry < source.nnz; entry += thread_count()) {
    const int64_t matrix = source.rows == source.height ? 0 : source.row_of(entry) / source.height;
    keys[entry] = matrix * source.width + source.columns[entry];
  }
}

__global__ void finish_kernel(int64_t* offsets, int64_t offset_count, std::int32_t* rows, const std::uint64_t* keys,
                              const int64_t* entries, Source source) {
  for (int64_t i = thread_index(); i < offset_count; i += thread_count()) offsets[i] = count_below(keys, source.nnz, i);
  for (int64_t i = thread_index(); i < source.nnz; i += thread_count()) {
    rows[i] = static_cast<std::int32_t>(source.row_of(entries[i]) % source.height);
  }
}

__global__ void rows_kernel(int64_t* rows, Source source) {
  for (int64_t entry = thread_index(); entry < source.nnz; entry += thread_count()) rows[entry] = source.row_of(entry);
}

__global__ void shortfall_kernel(std::uint64_t* keys, Source source, int64_t longest) {
  for (int64_t row = thread_index(); row < source.rows; row += thread_count())
    keys[row] = longest - (source.offsets[row + 1] - source.offsets[row]);
}

Source source_of(const Csr& csr, int64_t height = 0, int64_t width = 0) {
  return {elements<int64_t>(csr.offsets),
          elements<std::int32_t>(csr.columns),
          csr.offsets.numel() - 1,
          csr.columns.numel(),
          height,
          width};
}

/// A stable sort of keys that are at most `largest`. It returns them sorted, and writes where each came from.
Tensor sort_keys(const Tensor& origins, const Tensor& keys, int64_t largest) {
  const Tensor sorted = empty_like(keys), numbers = arange(keys.numel(), keys.options());
  std::size_t bytes = 0;
  const auto sort = [&](void* workspace) {
    const auto bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(largest) | 1));
    check(cub::DeviceRadixSort::SortPairs(workspace, bytes, elements<const std::uint64_t>(keys),
                                          elements<std::uint64_t>(sorted), elements<const int64_t>(numbers),
                                          elements<int64_t>(origins), keys.numel(), 0, bits, stream()));
  };
  sort(nullptr);
  sort(empty({bytes}, {DType::u8, keys.device()}).data_ptr());
  return sorted;
}

void transpose_entries(const TransposedCsr& out, const Csr& csr, int64_t height, int64_t width) {
  const Source source = source_of(csr, height, width);
  const int64_t offset_count = out.csr.offsets.numel();
  const Tensor keys = empty_like(out.entries);
  launch(keys_kernel, Grid::of_threads(source.nnz), elements<std::uint64_t>(keys), source);
  const Tensor sorted = sort_keys(out.entries, keys, offset_count);
  launch(finish_kernel, Grid::of_threads(std::max(source.nnz, offset_count)), elements<int64_t>(out.csr.offsets),
         offset_count, elements<std::int32_t>(out.csr.columns), elements<std::uint64_t>(sorted),
         elements<int64_t>(out.entries), source);
}

void find_entry_rows(const Tensor& out, const Csr& csr) {
  launch(rows_kernel, Grid::of_threads(out.numel()), elements<int64_t>(out), source_of(csr));
}

void order_longest_first(const Tensor& out, const Csr& csr, int64_t longest) {
  const Tensor keys = empty_like(out);
  launch(shortfall_kernel, Grid::of_threads(out.numel()), elements<std::uint64_t>(keys), source_of(csr), longest);
  sort_keys(out, keys, longest);
}

}  // namespace

const PlanKernels PlanKernels::cuda{transpose_entries, find_entry_rows, order_longest_first};

}  // namespace lacuna::detail
