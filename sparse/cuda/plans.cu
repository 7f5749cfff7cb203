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

__global__ void keys_kernel(std::uint64_t* keys, int64_t* entries, Source source) {
  for (int64_t entry = thread_index(); entry < source.nnz; entry += thread_count()) {
    const int64_t matrix = source.rows == source.height ? 0 : source.row_of(entry) / source.height;
    keys[entry] = matrix * source.width + source.columns[entry];
    entries[entry] = entry;
  }
}

__global__ void finish_kernel(int64_t* offsets, int64_t offset_count, std::int32_t* rows, const std::uint64_t* keys,
                              const int64_t* entries, Source source) {
  for (int64_t i = thread_index(); i < offset_count; i += thread_count()) offsets[i] = count_below(keys, source.nnz, i);
  for (int64_t i = thread_index(); i < source.nnz; i += thread_count()) {
    rows[i] = static_cast<std::int32_t>(source.row_of(entries[i]) % source.height);
  }
}

/// A stable sort of the entries by column.
void transpose_entries(const TransposedCsr& out, const Csr& csr, int64_t height, int64_t width) {
  const int64_t nnz = csr.columns.numel(), offset_count = out.csr.offsets.numel();
  const Source source{
      elements<int64_t>(csr.offsets), elements<std::int32_t>(csr.columns), csr.offsets.numel() - 1, nnz, height, width};
  const Tensor scratch = empty({3, nnz}, csr.offsets.options());
  std::uint64_t *keys = elements<std::uint64_t>(scratch), *sorted_keys = keys + nnz;
  int64_t *numbers = elements<int64_t>(scratch) + 2 * nnz, *entries = elements<int64_t>(out.entries);
  launch(keys_kernel, Grid::of_threads(nnz), keys, numbers, source);

  std::size_t bytes = 0;
  const auto sort = [&](void* workspace) {
    const auto bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(offset_count)));
    check(
        cub::DeviceRadixSort::SortPairs(workspace, bytes, keys, sorted_keys, numbers, entries, nnz, 0, bits, stream()));
  };
  sort(nullptr);
  sort(empty({bytes}, {DType::u8, scratch.device()}).data_ptr());
  launch(finish_kernel, Grid::of_threads(std::max(nnz, offset_count)), elements<int64_t>(out.csr.offsets), offset_count,
         elements<std::int32_t>(out.csr.columns), sorted_keys, entries, source);
}

}  // namespace

const PlanKernels PlanKernels::cuda{transpose_entries};

}  // namespace lacuna::detail
