#include <algorithm>
#include <cmath>
#include <utility>

#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail {
namespace {

template <class Word>
void gather_words(const Lookup lookup, int64_t begin, int64_t end) {
  const int64_t inner = lookup.inner, count = lookup.count;
  for (int64_t outer = begin / count; outer * count < end; ++outer) {
    const Word* table = static_cast<const Word*>(lookup.table) + outer * lookup.size * inner;
    Word* picked = static_cast<Word*>(lookup.picked) + outer * count * inner;
    const int64_t* index = lookup.index + (lookup.by_slice ? 0 : outer * count * inner);
    const int64_t first = std::max<int64_t>(0, begin - outer * count), last = std::min(count, end - outer * count);
    if (inner == 1) {
#pragma GCC unroll 4
      for (int64_t j = first; j < last; ++j) picked[j] = table[index[j]];
    } else if (lookup.by_slice) {
      for (int64_t j = first; j < last; ++j) std::copy_n(table + index[j] * inner, inner, picked + j * inner);
    } else {
      for (int64_t at = first * inner; at < last * inner; at += inner) {
        for (int64_t i = 0; i < inner; ++i) picked[at + i] = table[index[at + i] * inner + i];
      }
    }
  }
}

void gather_elements(const Lookup& lookup) {
  cpu::parallel_for(lookup.outer * lookup.count, lookup.inner, [&](int64_t begin, int64_t end) {
    with_word(element_size(lookup.dtype), [&]<class Word>() { gather_words<Word>(lookup, begin, end); });
  });
}

/// Calls pair(offset in the table, offset in `picked`), in order for each place. No two threads get one place: they
/// share out the table's slices, or else its lines along the indexed dimension.
template <bool kBackwards = false, class Pair>
void for_pairs(const Lookup& lookup, const Pair& shared_pair) {
  constexpr int64_t kStrip = 64;
  const bool by_rows = lookup.by_slice && lookup.inner > 1;
  const int64_t terms = lookup.count * lookup.inner;
  const int64_t shares = by_rows && lookup.inner >= kStrip / 2
                             ? ceil_div(cpu::threads_for(lookup.outer * lookup.count, lookup.inner), lookup.outer)
                             : ceil_div(lookup.inner, kStrip);
  cpu::parallel_for(lookup.outer * shares, terms / shares, [&](int64_t begin, int64_t end) {
    const Pair pair = shared_pair;
    // A stretch of rows is still in the cache of the thread that cleared it.
    const int64_t inner = lookup.inner, count = lookup.count, stretch = ceil_div(lookup.size, shares);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t outer = task / shares, share = task % shares, to = outer * lookup.size * inner,
                    from = outer * terms;
      const int64_t* index = lookup.index + (lookup.by_slice ? 0 : from);
      for (int64_t turn = 0; turn < count; ++turn) {
        const int64_t j = kBackwards ? count - 1 - turn : turn;
        if (inner == 1) {
          pair(to + index[j], from + j);
        } else if (!by_rows) {
          for (int64_t i = share * kStrip; i < std::min(inner, (share + 1) * kStrip); ++i)
            pair(to + index[j * inner + i] * inner + i, from + j * inner + i);
        } else if (const int64_t row = index[j]; row >= share * stretch && row < (share + 1) * stretch) {
#pragma omp simd
          for (int64_t i = 0; i < inner; ++i) pair(to + row * inner + i, from + j * inner + i);
        }
      }
    }
  });
}

/// Each element of the table becomes merge(itself, one that is paired with it).
template <class T, class Merge>
void merge_pairs(const Lookup& lookup, Merge merge) {
  for_pairs(lookup, [merge, table = static_cast<T*>(lookup.table), picked = static_cast<const T*>(lookup.picked)](
                        int64_t to, int64_t from) { table[to] = merge(table[to], picked[from]); });
}

void scatter_add_elements(const Lookup& lookup) {
  with_compute_type(lookup.dtype,
                    [&]<class T>() { merge_pairs<T>(lookup, [](T total, T term) { return total + term; }); });
}

void keep_extremes(const Lookup& lookup, bool largest) {
  with_compute_type(lookup.dtype, [&]<class T>() {
    // These compile to one instruction, where a branch would be mispredicted. They keep a NaN that is there.
    if (largest) return merge_pairs<T>(lookup, [](T best, T x) { return std::isnan(x) ? x : std::max(best, x); });
    merge_pairs<T>(lookup, [](T best, T x) { return std::isnan(x) ? x : std::min(best, x); });
  });
}

void replace_elements(const Lookup& lookup, bool* stays) {
  with_word(element_size(lookup.dtype), [&]<class Word>() {
    for_pairs(lookup, [table = static_cast<Word*>(lookup.table), picked = static_cast<const Word*>(lookup.picked)](
                          int64_t to, int64_t from) { table[to] = picked == nullptr ? Word{} : picked[from]; });
  });
  if (stays == nullptr) return;
  // In the opposite order, those that stay come first.
  const Buffer marks = Buffer::zeros({lookup.outer, lookup.size, lookup.inner}, DType::boolean, Device::cpu());
  for_pairs<true>(lookup, [taken = elements<bool>(marks), stays](int64_t to, int64_t from) {
    stays[from] = !std::exchange(taken[to], true);
  });
}

void copy_diagonals(const RawArray& out, const RawArray& x, int64_t low, int64_t high) {
  const int64_t rows = x.size(-2), columns = x.size(-1), size = element_size(x.dtype());
  cpu::parallel_for(x.numel() / columns, columns, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const auto bytes_before = [&](int64_t diagonal) {
        return std::clamp<int64_t>(line % rows + diagonal, 0, columns) * size;
      };
      const int64_t first = bytes_before(low), last = std::max(first, bytes_before(high + 1));
      char* to = elements<char>(out) + line * columns * size;
      std::fill(to, to + first, 0);
      std::copy_n(elements<char>(x) + line * columns * size + first, last - first, to + first);
      std::fill(to + last, to + columns * size, 0);
    }
  });
}

}  // namespace

constinit const IndexKernels IndexKernels::cpu{gather_elements, scatter_add_elements, replace_elements, keep_extremes,
                                               copy_diagonals};

}  // namespace lacuna::detail
