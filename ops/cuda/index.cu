#include <thrust/binary_search.h>
#include <thrust/execution_policy.h>

#include <bit>

#include "lacuna/ops/cuda/sort.h"
#include "lacuna/ops/detail/extreme_kernels.h"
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

template <class T>
__global__ void atomic_extreme_kernel(Lookup lookup, bool largest, BadIndex* report) {
  using Word = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;
  for (int64_t at = thread_index(); at < lookup.outer * lookup.count * lookup.inner; at += thread_count()) {
    const int64_t to = paired_offset(lookup, at, report);
    if (to < 0) continue;
    const T value = static_cast<const T*>(lookup.picked)[at] + T{0};  // Without -0, the order does not show.
    Word* place = static_cast<Word*>(lookup.table) + to;
    for (Word seen = *place; beats(value, std::bit_cast<T>(seen), largest);) {
      const Word found = atomicCAS(place, seen, std::bit_cast<Word>(value));
      if (found == seen) break;
      seen = found;
    }
  }
}

/// Where each index leads: a slice, or an offset in the table. One that is out of range gets `beyond`.
__global__ void targets_kernel(Lookup lookup, int64_t* targets, int64_t count, int64_t beyond, BadIndex* report) {
  if (lookup.by_slice) lookup.inner = 1;
  for (int64_t at = thread_index(); at < count; at += thread_count()) {
    const int64_t target = paired_offset(lookup, at, report);
    targets[at] = target < 0 ? beyond : target;
  }
}

/// For slices whose targets are sorted: the thread at the first with each target adds them all, in order.
template <class T>
__global__ void ordered_add_kernel(Lookup lookup, const int64_t* targets, const int64_t* places) {
  for (int64_t at = thread_index(); at < lookup.outer * lookup.count * lookup.inner; at += thread_count()) {
    int64_t outer = at;
    const int64_t i = take_digit(outer, lookup.inner), first = take_digit(outer, lookup.count), target = targets[first];
    if (target == lookup.size || (first > 0 && targets[first - 1] == target)) continue;
    const bool repeats = first + 1 < lookup.count && targets[first + 1] == target;
    const int64_t end =
        repeats ? thrust::upper_bound(thrust::seq, targets + first, targets + lookup.count, target) - targets
                : first + 1;
    T total = 0;
#pragma unroll 8
    for (int64_t j = first; j < end; ++j)
      total += static_cast<const T*>(lookup.picked)[(outer * lookup.count + places[j]) * lookup.inner + i];
    static_cast<T*>(lookup.table)[(outer * lookup.size + target) * lookup.inner + i] += total;
  }
}

template <class T>
void add_in_order(const Lookup& lookup) {
  Lookup slices = lookup;
  if (!lookup.by_slice) {
    slices.size *= lookup.outer * lookup.inner;
    slices.count *= lookup.outer * lookup.inner;
    slices.outer = slices.inner = 1;
  }
  const Buffer targets({slices.count}, DType::i64, device()), places({slices.count}, DType::i64, device());
  launch(targets_kernel, Grid::of_threads(slices.count), lookup, elements<int64_t>(targets), slices.count, slices.size,
         bad_index_report());
  const Buffer sorted = sort_keys(elements<int64_t>(places), targets, slices.size);
  launch(ordered_add_kernel<T>, Grid::of_threads(slices.outer * slices.count * slices.inner), slices,
         elements<int64_t>(sorted), elements<int64_t>(places));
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
    if (is_deterministic()) return add_in_order<T>(lookup);
    using Atomic = std::conditional_t<std::is_integral_v<T>, unsigned long long, T>;
    launch(atomic_add_kernel<Atomic>, Grid::of_threads(lines * lookup.count), lookup, bad_index_report());
  });
}

void scatter_extremes(const Lookup& lookup, bool largest) {
  with_compute_type(lookup.dtype, [&]<class T>() {
    launch(atomic_extreme_kernel<T>, Grid::of_threads(lookup.outer * lookup.count * lookup.inner), lookup, largest,
           bad_index_report());
  });
}

}  // namespace

const ExtremeKernels ExtremeKernels::cuda{scatter_extremes};
const IndexKernels IndexKernels::cuda{gather_elements, scatter_add_elements};

}  // namespace lacuna::detail
