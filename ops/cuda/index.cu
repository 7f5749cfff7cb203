#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// The offset in the table that pairs with an offset in `picked`; -1 for an index out of range.
__device__ int64_t paired_offset(const Lookup& lookup, int64_t offset, BadIndex* report) {
  int64_t outer = offset;
  const int64_t i = take_digit(outer, lookup.inner), j = take_digit(outer, lookup.count);
  const int64_t position = lookup.index[lookup.by_slice ? j : offset];
  if (position >= 0 && position < lookup.size) return (outer * lookup.size + position) * lookup.inner + i;
  report_bad_index(report, lookup.op, position, lookup.size);
  return -1;
}

template <class Word>
__global__ void gather_kernel(Lookup lookup, BadIndex* report) {
  for (int64_t at = thread_index(); at < lookup.outer * lookup.count * lookup.inner; at += thread_count()) {
    const int64_t from = paired_offset(lookup, at, report);
    static_cast<Word*>(lookup.picked)[at] = from < 0 ? Word{} : static_cast<const Word*>(lookup.table)[from];
  }
}

template <class T>
__global__ void atomic_add_kernel(Lookup lookup, BadIndex* report) {
  for (int64_t at = thread_index(); at < lookup.outer * lookup.count * lookup.inner; at += thread_count()) {
    const int64_t to = paired_offset(lookup, at, report);
    if (to >= 0) atomicAdd(static_cast<T*>(lookup.table) + to, static_cast<const T*>(lookup.picked)[at]);
  }
}

/// One thread adds all of a line along the indexed dimension, in order.
template <class T>
__global__ void ordered_add_kernel(Lookup lookup, BadIndex* report) {
  for (int64_t line = thread_index(); line < lookup.outer * lookup.inner; line += thread_count()) {
    for (int64_t j = 0; j < lookup.count; ++j) {
      const int64_t at = (line / lookup.inner * lookup.count + j) * lookup.inner + line % lookup.inner;
      const int64_t to = paired_offset(lookup, at, report);
      if (to >= 0) static_cast<T*>(lookup.table)[to] += static_cast<const T*>(lookup.picked)[at];
    }
  }
}

void gather_elements(const Lookup& lookup) {
  Lookup words = lookup;
  int64_t bytes = element_size(lookup.dtype);
  if (lookup.by_slice && lookup.inner * bytes % sizeof(uint4) == 0 && is_aligned(lookup.table)) {
    words.inner = lookup.inner * bytes / sizeof(uint4);
    bytes = sizeof(uint4);
  }
  const auto kernel = bytes == 16  ? gather_kernel<uint4>
                      : bytes == 8 ? gather_kernel<std::uint64_t>
                      : bytes == 4 ? gather_kernel<std::uint32_t>
                      : bytes == 2 ? gather_kernel<std::uint16_t>
                                   : gather_kernel<std::uint8_t>;
  launch(kernel, Grid::of_threads(words.outer * words.count * words.inner), words, bad_index_report());
}

void scatter_add_elements(const Lookup& lookup) {
  with_compute_type(lookup.dtype, [&]<class T>() {
    const int64_t lines = lookup.outer * lookup.inner;
    if (is_deterministic()) return launch(ordered_add_kernel<T>, Grid::of_threads(lines), lookup, bad_index_report());
    using Atomic = std::conditional_t<std::is_integral_v<T>, unsigned long long, T>;
    launch(atomic_add_kernel<Atomic>, Grid::of_threads(lines * lookup.count), lookup, bad_index_report());
  });
}

}  // namespace

const IndexKernels IndexKernels::cuda{gather_elements, scatter_add_elements};

}  // namespace lacuna::detail
