#include <thrust/binary_search.h>
#include <thrust/execution_policy.h>

#include <bit>

#include "lacuna/ops/cuda/sort.cuh"
#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/ops/detail/reduce_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// What pairs with an offset in `picked`: a line of the table, and the position along it that the index holds.
struct Paired {
  Paired() = default;
  __device__ Paired(const Lookup& lookup, int64_t offset) {
    int64_t outer = offset;
    const int64_t i = lookup.inner == 1 ? 0 : take_digit(outer, lookup.inner);
    turn = take_digit(outer, lookup.count);
    line = outer * lookup.size * lookup.inner + i, position = lookup.index[lookup.by_slice ? turn : offset];
  }

  /// -1 for an index out of range.
  __device__ int64_t offset(const Lookup& lookup, BadIndex* report) const {
    if (position >= 0 && position < lookup.size) return line + position * lookup.inner;
    report_bad_index(report, lookup.op, position, lookup.size);
    return -1;
  }

  int64_t turn, line, position;
};

__device__ int64_t paired_offset(const Lookup& lookup, int64_t offset, BadIndex* report) {
  return Paired(lookup, offset).offset(lookup, report);
}

constexpr int kTogether = 4;  // Pairs whose loads are in flight.

Grid grid_of_pairs(const Lookup& lookup) {
  return Grid::of_threads(ceil_div(lookup.outer * lookup.count * lookup.inner, kTogether));
}

/// Calls use(offset in `picked`, offset in the table, turn along the index, fetch(those offsets)) for this thread's
/// pairs.
template <class Fetch, class Use>
__device__ void for_pairs(const Lookup& lookup, BadIndex* report, const Fetch& fetch, const Use& use) {
  const int64_t total = lookup.outer * lookup.count * lookup.inner;
  for (int64_t first = int64_t{blockIdx.x} * kThreads * kTogether + threadIdx.x; first < total;
       first += thread_count() * kTogether) {
    const auto at = [&](int k) { return min(first + k * kThreads, total - 1); };
    Paired pairs[kTogether];
    int64_t offsets[kTogether];
    decltype(fetch(0, 0)) fetched[kTogether] = {};
#pragma unroll
    for (int k = 0; k < kTogether; ++k) pairs[k] = Paired(lookup, at(k));
#pragma unroll
    for (int k = 0; k < kTogether; ++k) offsets[k] = pairs[k].offset(lookup, report);
#pragma unroll
    for (int k = 0; k < kTogether; ++k) {
      if (offsets[k] >= 0) fetched[k] = fetch(at(k), offsets[k]);
    }
#pragma unroll
    for (int k = 0; k < kTogether; ++k) {
      if (first + k * kThreads < total) use(at(k), offsets[k], pairs[k].turn, fetched[k]);
    }
  }
}

/// Where an element of the index leads: to a slice, or to an offset in the table. Likewise -1 if it is out of range.
__device__ int64_t target_of(Lookup lookup, int64_t at, BadIndex* report) {
  if (lookup.by_slice) lookup.inner = 1;
  return paired_offset(lookup, at, report);
}

template <class Word>
__global__ void gather_kernel(Lookup lookup, BadIndex* report) {
  for_pairs(
      lookup, report, [&](int64_t, int64_t from) { return static_cast<const Word*>(lookup.table)[from]; },
      [&](int64_t at, int64_t, int64_t, Word word) { static_cast<Word*>(lookup.picked)[at] = word; });
}

/// Leaves the last turn that reaches each place of the table.
__global__ void claim_kernel(Lookup lookup, unsigned* turns, BadIndex* report) {
  for_pairs(
      lookup, report, [](int64_t, int64_t) { return 0; },
      [&](int64_t, int64_t to, int64_t turn, int) {
        if (to >= 0) atomicMax(turns + to, static_cast<unsigned>(turn));
      });
}

/// Zeros need no turns.
template <class Word>
__global__ void replace_kernel(Lookup lookup, const unsigned* turns, bool* stays, BadIndex* report) {
  struct Claim {
    unsigned turn;
    Word word;
  };
  const auto fetch = [&](int64_t at, int64_t to) {
    return turns == nullptr ? Claim{} : Claim{turns[to], static_cast<const Word*>(lookup.picked)[at]};
  };
  for_pairs(lookup, report, fetch, [&](int64_t at, int64_t to, int64_t turn, Claim claim) {
    const bool is_last = to >= 0 && (turns == nullptr || claim.turn == turn);
    if (is_last) static_cast<Word*>(lookup.table)[to] = claim.word;
    if (stays != nullptr) stays[at] = is_last;
  });
}

/// The piles among the targets, which are slices or elements of the table. Their terms are added up in float64.
struct Piles {
  /// So many of a target's terms are sampled, on average, when it has half of kMostTerms.
  static constexpr int kSamples = kMostTerms / kStretch / 2;

  /// One for each sampled target, in a hash table that is at most half full. Targets and piles count from 1.
  struct Entry {
    unsigned long long target, samples, pile;
  };

  /// The target's entry, or else an empty one.
  template <bool kInserts>
  __device__ Entry& find(int64_t target) const {
    const unsigned long long key = target + 1;
    for (uint64_t at = split_mix(0, key);; ++at) {
      Entry& entry = entries[at & mask];
      const unsigned long long found = kInserts ? atomicCAS(&entry.target, 0ULL, key) : entry.target;
      if (found == 0 || found == key) return entry;
    }
  }

  unsigned long long* count = nullptr;  ///< Null if there can be no piles.
  Entry* entries = nullptr;
  uint64_t mask = 0;
  int64_t* targets = nullptr;  ///< One for each pile.
  double* sums = nullptr;      ///< [piles, the elements of a target]
};

/// Where the terms for an offset in the table are added up; null unless it belongs to a pile.
__device__ double* sums_for(const Lookup& lookup, const Piles& piles, int64_t offset) {
  int64_t target = offset, line = 0, lines = 1;
  if (lookup.by_slice) {
    const int64_t i = take_digit(offset, lookup.inner);
    target = take_digit(offset, lookup.size), line = offset * lookup.inner + i, lines = lookup.outer * lookup.inner;
  }
  const auto pile = static_cast<int64_t>(piles.find<false>(target).pile);
  return pile == 0 ? nullptr : piles.sums + (pile - 1) * lines + line;
}

__global__ void find_piles_kernel(Lookup lookup, Piles piles, int64_t samples, BadIndex* report) {
  for (int64_t at = thread_index(); at < samples; at += thread_count()) {
    const int64_t target = target_of(lookup, sampled_term(at), report);
    if (target < 0) continue;
    Piles::Entry& entry = piles.find<true>(target);
    if (atomicAdd(&entry.samples, 1ULL) + 1 != Piles::kSamples) continue;
    const unsigned long long pile = atomicAdd(piles.count, 1ULL);
    entry.pile = pile + 1, piles.targets[pile] = target;
  }
}

/// A thread takes kCount evenly spaced elements of one slice, which share the work of finding their place.
template <class T, int kCount>
__global__ void atomic_add_kernel(Lookup lookup, Piles piles, BadIndex* report) {
  const int64_t spacing = lookup.inner / kCount;
  const bool has_piles = piles.count != nullptr && *piles.count > 0;
  for (int64_t task = thread_index(); task < lookup.outer * lookup.count * spacing; task += thread_count()) {
    int64_t at = task;
    if constexpr (kCount > 1) {
      const int64_t i = take_digit(at, spacing);
      at = at * lookup.inner + i;
    }
    T terms[kCount];
#pragma unroll
    for (int k = 0; k < kCount; ++k) terms[k] = static_cast<const T*>(lookup.picked)[at + k * spacing];
    const int64_t to = paired_offset(lookup, at, report);
    if (to < 0) continue;
    double* sums = has_piles ? sums_for(lookup, piles, to) : nullptr;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (sums == nullptr)
        atomicAdd(static_cast<T*>(lookup.table) + to + k * spacing, terms[k]);
      else
        atomicAdd(sums + k * spacing, static_cast<double>(terms[k]));
    }
  }
}

__global__ void add_piles_kernel(Lookup slices, Piles piles) {
  const int64_t count = static_cast<int64_t>(*piles.count) * slices.outer * slices.inner;
  for (int64_t at = thread_index(); at < count; at += thread_count()) {
    int64_t pile = at;
    const int64_t i = take_digit(pile, slices.inner), outer = take_digit(pile, slices.outer);
    float& total = static_cast<float*>(slices.table)[(outer * slices.size + piles.targets[pile]) * slices.inner + i];
    total = static_cast<float>(total + piles.sums[at]);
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

/// An index that is out of range gets `beyond`.
__global__ void targets_kernel(Lookup lookup, int64_t* targets, int64_t count, int64_t beyond, BadIndex* report) {
  for (int64_t at = thread_index(); at < count; at += thread_count()) {
    const int64_t target = target_of(lookup, at, report);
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
    std::conditional_t<std::is_integral_v<T>, T, double> total = 0;
#pragma unroll 8
    for (int64_t j = first; j < end; ++j)
      total += static_cast<const T*>(lookup.picked)[(outer * lookup.count + places[j]) * lookup.inner + i];
    static_cast<T*>(lookup.table)[(outer * lookup.size + target) * lookup.inner + i] += total;
  }
}

/// The lookup with each of its targets as a slice.
Lookup as_slices(const Lookup& lookup) {
  Lookup slices = lookup;
  if (!lookup.by_slice) {
    slices.size *= lookup.outer * lookup.inner;
    slices.count *= lookup.outer * lookup.inner;
    slices.outer = slices.inner = 1;
  }
  return slices;
}

template <class T>
void add_in_order(const Lookup& lookup) {
  const Lookup slices = as_slices(lookup);
  const Buffer targets({slices.count}, DType::i64, device()), places({slices.count}, DType::i64, device());
  launch(targets_kernel, Grid::of_threads(slices.count), lookup, elements<int64_t>(targets), slices.count, slices.size,
         bad_index_report());
  const Buffer sorted = sort_keys(elements<int64_t>(places), targets, slices.size);
  launch(ordered_add_kernel<T>, Grid::of_threads(slices.outer * slices.count * slices.inner), slices,
         elements<int64_t>(sorted), elements<int64_t>(places));
}

template <class T>
void add_atomically(const Lookup& lookup, const Piles& piles = {}) {
  constexpr int kCount = 4;
  const int64_t terms = lookup.outer * lookup.count * lookup.inner;
  // Neighbouring threads must still fill the sectors of memory that they touch.
  const bool shares = lookup.by_slice && lookup.inner % (8 * kCount) == 0;
  launch(shares ? atomic_add_kernel<T, kCount> : atomic_add_kernel<T, 1>,
         Grid::of_threads(shares ? terms / kCount : terms), lookup, piles, bad_index_report());
}

/// For float32. The memory for the piles follows from the sizes alone, so nothing waits for the GPU.
void add_minding_piles(const Lookup& lookup) {
  const Lookup slices = as_slices(lookup);
  const int64_t samples = slices.count / kStretch, most = std::min(samples / Piles::kSamples, slices.size);
  const int64_t sums = most * slices.outer * slices.inner;
  const auto entries = std::bit_ceil<uint64_t>(2 * samples);
  const int64_t table_words = entries * sizeof(Piles::Entry) / sizeof(int64_t);
  const Buffer memory = Buffer::zeros({1 + table_words + most + sums}, DType::i64, device());
  auto* words = elements<int64_t>(memory);
  const Piles piles{elements<unsigned long long>(memory), reinterpret_cast<Piles::Entry*>(words + 1), entries - 1,
                    words + 1 + table_words, elements<double>(memory) + 1 + table_words + most};
  launch(find_piles_kernel, Grid::of_threads(samples), lookup, piles, samples, bad_index_report());
  add_atomically<float>(lookup, piles);
  launch(add_piles_kernel, Grid::of_threads(sums), slices, piles);
}

void gather_elements(const Lookup& lookup) {
  Lookup words = lookup;
  int64_t bytes = element_size(lookup.dtype);
  if (lookup.by_slice && lookup.inner * bytes % sizeof(uint4) == 0 && is_aligned(lookup.table)) {
    words.inner = lookup.inner * bytes / sizeof(uint4);
    bytes = sizeof(uint4);
  }
  const auto run = [&]<class Word>() { launch(gather_kernel<Word>, grid_of_pairs(words), words, bad_index_report()); };
  bytes == sizeof(uint4) ? run.operator()<uint4>() : with_word(bytes, run);
}

void replace_elements(const Lookup& lookup, bool* stays) {
  Buffer turns;
  if (lookup.picked != nullptr) {
    turns = Buffer::zeros({lookup.outer, lookup.size, lookup.inner}, DType::f32, device());
    launch(claim_kernel, grid_of_pairs(lookup), lookup, elements<unsigned>(turns), bad_index_report());
  }
  with_word(element_size(lookup.dtype), [&]<class Word>() {
    launch(replace_kernel<Word>, grid_of_pairs(lookup), lookup, elements<unsigned>(turns), stays, bad_index_report());
  });
}

void scatter_add_elements(const Lookup& lookup) {
  with_compute_type(lookup.dtype, [&]<class T>() {
    if (is_deterministic()) return add_in_order<T>(lookup);
    if (lookup.dtype == DType::f32 && lookup.count > kMostTerms) return add_minding_piles(lookup);
    add_atomically<std::conditional_t<std::is_integral_v<T>, unsigned long long, T>>(lookup);
  });
}

void keep_extremes(const Lookup& lookup, bool largest) {
  with_compute_type(lookup.dtype, [&]<class T>() {
    launch(atomic_extreme_kernel<T>, Grid::of_threads(lookup.outer * lookup.count * lookup.inner), lookup, largest,
           bad_index_report());
  });
}

/// A thread takes 16 bytes of the result, which may lie in several rows.
template <class Word, int kCount = 16 / sizeof(Word)>
__global__ void diagonals_kernel(Word* out, const Word* x, int64_t count, int64_t rows, int64_t columns, int64_t low,
                                 int64_t high) {
  for (int64_t at = thread_index() * kCount; at < count; at += thread_count() * kCount) {
    int64_t rest = at, column = take_digit(rest, columns), row = take_digit(rest, rows);
    Pack<Word, kCount> words;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      words[i] = at + i < count && column - row >= low && column - row <= high ? x[at + i] : 0;
      if (++column == columns) column = 0, row = row + 1 == rows ? 0 : row + 1;
    }
    if (at + kCount <= count) {
      *reinterpret_cast<uint4*>(out + at) = reinterpret_cast<const uint4&>(words);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (at + i < count) out[at + i] = words[i];
    }
  }
}

void copy_diagonals(const RawArray& out, const RawArray& x, int64_t low, int64_t high) {
  with_word(element_size(x.dtype()), [&]<class Word>() {
    launch(diagonals_kernel<Word>, Grid::of_threads(ceil_div(x.numel() * sizeof(Word), 16)), elements<Word>(out),
           elements<Word>(x), x.numel(), x.size(-2), x.size(-1), low, high);
  });
}

}  // namespace

const IndexKernels IndexKernels::cuda{gather_elements, scatter_add_elements, replace_elements, keep_extremes,
                                      copy_diagonals};

}  // namespace lacuna::detail
