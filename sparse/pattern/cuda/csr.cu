#include <thrust/binary_search.h>
#include <thrust/execution_policy.h>

#include "lacuna/ops/cuda/sort.h"
#include "lacuna/sparse/pattern/csr_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

__device__ int64_t row_of(const Entries& csr, int64_t entry) {
  return thrust::upper_bound(thrust::seq, csr.offsets, csr.offsets + csr.rows, entry) - csr.offsets - 1;
}

__global__ void keys_kernel(int64_t* keys, Entries csr) {
  for (int64_t entry = thread_index(); entry < csr.nnz; entry += thread_count())
    keys[entry] = (csr.rows == csr.height ? 0 : csr.first_column(row_of(csr, entry))) + csr.columns[entry];
}

__global__ void finish_kernel(TransposedEntries out, const int64_t* keys, Entries csr) {
  for (int64_t i = thread_index(); i < out.offset_count; i += thread_count())
    out.offsets[i] = thrust::lower_bound(thrust::seq, keys, keys + csr.nnz, i) - keys;
  for (int64_t i = thread_index(); i < csr.nnz; i += thread_count())
    out.rows[i] = static_cast<std::int32_t>(row_of(csr, out.entries[i]) % csr.height);
}

__global__ void rows_kernel(int64_t* rows, Entries csr) {
  for (int64_t entry = thread_index(); entry < csr.nnz; entry += thread_count()) rows[entry] = row_of(csr, entry);
}

__global__ void shortfall_kernel(int64_t* keys, Entries csr, int64_t longest) {
  for (int64_t row = thread_index(); row < csr.rows; row += thread_count())
    keys[row] = longest - (csr.offsets[row + 1] - csr.offsets[row]);
}

void transpose_entries(const TransposedEntries& out, const Entries& csr) {
  const Buffer keys({csr.nnz}, DType::i64, device());
  launch(keys_kernel, Grid::of_threads(csr.nnz), elements<int64_t>(keys), csr);
  const Buffer sorted = sort_keys(out.entries, keys, out.offset_count);
  launch(finish_kernel, Grid::of_threads(std::max(csr.nnz, out.offset_count)), out, elements<int64_t>(sorted), csr);
}

void find_entry_rows(int64_t* out, const Entries& csr) { launch(rows_kernel, Grid::of_threads(csr.nnz), out, csr); }

void order_longest_first(int64_t* out, const Entries& csr, int64_t longest) {
  const Buffer keys({csr.rows}, DType::i64, device());
  launch(shortfall_kernel, Grid::of_threads(csr.rows), elements<int64_t>(keys), csr, longest);
  sort_keys(out, keys, longest);
}

}  // namespace

const CsrKernels CsrKernels::cuda{transpose_entries, find_entry_rows, order_longest_first};

}  // namespace lacuna::detail
