#include <bit>
#include <cub/block/block_scan.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_select.cuh>

#include "lacuna/ops/cuda/sort.cuh"
#include "lacuna/sparse/pattern/cuda/segments.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

template <class Step>
__global__ void items_kernel(int64_t count, Step step) {
  for (int64_t i = thread_index(); i < count; i += thread_count()) step(i);
}

template <class Step>
void for_items(int64_t count, const Step& step) {
  launch(items_kernel<Step>, Grid::of_threads(count), count, step);
}

void run_items(int64_t count, const ItemStep& any) {
  std::visit([&](const auto& step) { for_items(count, step); }, any);
}

void run_positions(const RawSegments& segments, const SegmentStep& any) {
  std::visit([&](const auto& step) { for_positions(segments, step); }, any);
}

struct Summary {
  static __device__ Summary of(int64_t length) {
    const auto capped = static_cast<int32_t>(std::min<int64_t>(length, INT32_MAX));
    return {length, capped, capped};
  }
  static __device__ Summary none() { return {0, INT32_MAX, -1}; }
  __device__ Summary operator+(Summary other) const {
    return {total + other.total, std::min(shortest, other.shortest), std::max(longest, other.longest)};
  }

  int64_t total;
  int32_t shortest, longest;
};

constexpr int kScanThreads = 512, kScanItems = 4;

/// Each block scans a stretch, after the `parts` before it. Without a summary to write, it only finds its own part.
__global__ void __launch_bounds__(kScanThreads)
    accumulate_kernel(int64_t* offsets, int64_t count, int64_t stretch, Summary* parts, int64_t* summary) {
  using Scan = cub::BlockScan<Summary, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage memory;
  Summary before = Summary::none();
  for (unsigned part = 0; summary != nullptr && part < blockIdx.x; ++part) before = before + parts[part];
  const int64_t end = min(count, (blockIdx.x + 1) * stretch);
  for (int64_t first = blockIdx.x * stretch; first < end; first += kScanThreads * kScanItems, __syncthreads()) {
    const int64_t own = first + threadIdx.x * kScanItems;
    Summary items[kScanItems], all;
    for (int i = 0; i < kScanItems; ++i) items[i] = own + i < end ? Summary::of(offsets[own + i + 1]) : Summary::none();
    Scan(memory).InclusiveScan(items, items, Plus(), all);
    for (int i = 0; i < kScanItems; ++i) {
      if (summary != nullptr && own + i < end) offsets[own + i + 1] = before.total + items[i].total;
    }
    before = before + all;
  }
  if (threadIdx.x > 0) return;
  if (summary == nullptr)
    parts[blockIdx.x] = before;
  else if (blockIdx.x + 1 == gridDim.x)
    offsets[0] = 0, summary[0] = before.total, summary[1] = before.shortest, summary[2] = before.longest;
}

void accumulate_lengths(int64_t* offsets, int64_t count, int64_t* summary) {
  constexpr int64_t kLeastStretch = 2 * kScanThreads * kScanItems, kMostBlocks = 256;
  const int64_t stretch = round_up(ceil_div(count, kMostBlocks), kLeastStretch), blocks = ceil_div(count, stretch);
  const Buffer parts({blocks, sizeof(Summary)}, DType::u8, device());
  const Grid grid(blocks, kScanThreads);
  if (blocks > 1) launch(accumulate_kernel, grid, offsets, count, stretch, elements<Summary>(parts), nullptr);
  launch(accumulate_kernel, grid, offsets, count, stretch, elements<Summary>(parts), summary);
}

// A key has a row in its high bits, and a column in the `shift` low ones.

int bits_below(int64_t size) { return std::bit_width(static_cast<uint64_t>(size - 1)); }

struct PairKey {
  __device__ void operator()(int64_t i) const { keys[i] = rows[i] << shift | columns[i]; }

  const int64_t *rows, *columns;
  int shift;
  int64_t* keys;
};

/// If it is given the offsets, it sorts too, by counting the row's smaller columns.
struct RowKey {
  __device__ void operator()(int64_t row, int64_t k, int64_t position) const {
    const int32_t column = columns[position], *others = columns + position - k;
    if (offsets != nullptr) {
      const int own = k, length = offsets[row + 1] - offsets[row];
      int rank = 0;
#pragma unroll 8
      for (int j = 0; j < length; ++j) rank += __ldg(others + j) < column + (j < own);
      position += rank - k;
    }
    keys[position] = row << shift | column;
  }

  const int32_t* columns;
  const int64_t* offsets;
  int shift;
  int64_t* keys;
};

struct KeyColumn {
  __device__ void operator()(int64_t i) const { columns[i] = keys[i] & ((int64_t{1} << shift) - 1); }

  const int64_t* keys;
  int shift;
  int32_t* columns;
};

/// It overwrites the keys.
Buffer sorted(const Buffer& keys, int64_t rows, int shift) {
  const Buffer spare({keys.numel()}, DType::i64, device());
  cub::DoubleBuffer both(elements<uint64_t>(keys), elements<uint64_t>(spare));
  with_workspace([&](void* workspace, std::size_t& bytes) {
    return cub::DeviceRadixSort::SortKeys(workspace, bytes, both, keys.numel(), 0,
                                          std::max(1, bits_below(rows) + shift), stream());
  });
  return both.selector == 0 ? keys : spare;
}

Buffer sorted_keys(const RawSegments& rows, const int32_t* columns, int shift) {
  constexpr int64_t kLongestCounted = 512;
  const bool are_short = rows.longest <= kLongestCounted;
  const Buffer keys({rows.total}, DType::i64, device());
  for_positions(rows, RowKey{columns, are_short ? rows.offsets : nullptr, shift, elements<int64_t>(keys)});
  return are_short ? keys : sorted(keys, rows.count, shift);
}

CsrBuffers csr_of(const Buffer& sorted_keys, int64_t rows, int shift) {
  if (CUB_VERSION < 200700 && sorted_keys.numel() > INT32_MAX) check(cudaErrorNotSupported);  // It counted in 32 bits.
  const Buffer offsets({rows + 1}, DType::i64, device()), distinct({sorted_keys.numel()}, DType::i64, device());
  int64_t *keys = elements<int64_t>(distinct), *last_offset = elements<int64_t>(offsets) + rows, nnz = 0;
  with_workspace([&](void* workspace, std::size_t& bytes) {
    return cub::DeviceSelect::Unique(workspace, bytes, elements<int64_t>(sorted_keys), keys, last_offset,
                                     sorted_keys.numel(), stream());
  });
  gpu::download(current_device(), &nnz, last_offset, sizeof(nnz));
  const Buffer columns({nnz}, DType::i32, device());
  for_items(nnz, KeyColumn{keys, shift, elements<int32_t>(columns)});
  for_items(rows, steps::Bound{keys, nnz, int64_t{1} << shift, elements<int64_t>(offsets)});
  return {offsets, columns};
}

void sort_segments(const RawSegments& segments, int32_t* values, int64_t size) {
  const int shift = bits_below(size);
  const Buffer keys = sorted_keys(segments, values, shift);
  for_items(segments.total, KeyColumn{elements<int64_t>(keys), shift, values});
}

CsrBuffers sort_and_merge(const RawArray& rows, const RawArray& columns, int64_t row_count, int64_t width) {
  const int shift = bits_below(width);
  const Buffer keys({rows.numel()}, DType::i64, device());
  for_items(rows.numel(), PairKey{elements<int64_t>(rows), elements<int64_t>(columns), shift, elements<int64_t>(keys)});
  return csr_of(sorted(keys, row_count, shift), row_count, shift);
}

__device__ int64_t row_of(const Entries& csr, int64_t entry) {
  return steps::first_at_least(csr.offsets, 0, csr.rows, entry + 1) - 1;
}

__global__ void columns_kernel(int64_t* keys, Entries csr) {
  for (int64_t entry = thread_index(); entry < csr.nnz; entry += thread_count())
    keys[entry] = (csr.rows == csr.height ? 0 : csr.first_column(row_of(csr, entry))) + csr.columns[entry];
}

__global__ void own_rows_kernel(int32_t* rows, const int64_t* entries, Entries csr) {
  for (int64_t i = thread_index(); i < csr.nnz; i += thread_count())
    rows[i] = static_cast<int32_t>(row_of(csr, entries[i]) % csr.height);
}

void transpose_entries(const RawArray& offsets, int32_t* rows, int64_t* entries, const Entries& csr) {
  const Buffer keys({csr.nnz}, DType::i64, device());
  launch(columns_kernel, Grid::of_threads(csr.nnz), elements<int64_t>(keys), csr);
  group_by_key(entries, elements<int64_t>(offsets), keys, offsets.numel() - 1);
  launch(own_rows_kernel, Grid::of_threads(csr.nnz), rows, entries, csr);
}

__global__ void shortfall_kernel(int64_t* keys, Entries csr, int64_t longest) {
  for (int64_t row = thread_index(); row < csr.rows; row += thread_count())
    keys[row] = longest - (csr.offsets[row + 1] - csr.offsets[row]);
}

void order_longest_first(int64_t* out, const Entries& csr, int64_t longest) {
  const Buffer keys({csr.rows}, DType::i64, device());
  launch(shortfall_kernel, Grid::of_threads(csr.rows), elements<int64_t>(keys), csr, longest);
  sort_keys(out, keys, longest);
}

}  // namespace

Buffer cuda::group_by_key(int64_t* places, int64_t* offsets, const RawArray& keys, int64_t largest) {
  const Buffer ordered = sort_keys(places, keys, largest);
  for_items(largest + 1, steps::Bound{elements<int64_t>(ordered), keys.numel(), 1, offsets});
  return ordered;
}

CsrBuffers cuda::merge_rows(const RawSegments& rows, const int32_t* columns, int64_t width) {
  const int shift = bits_below(width);
  return csr_of(sorted_keys(rows, columns, shift), rows.count, shift);
}

const SegmentKernels SegmentKernels::cuda{run_items,      run_positions,     accumulate_lengths, sort_segments,
                                          sort_and_merge, transpose_entries, order_longest_first};

}  // namespace lacuna::detail
