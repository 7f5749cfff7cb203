#include <algorithm>
#include <array>
#include <utility>

#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/ops/detail/sort_key.h"
#include "lacuna/tensor/cpu/parallel.h"
#include "lacuna/tensor/detail/allocator.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

template <class Word>
void gather_words(const Lookup& lookup) {
  const int64_t inner = lookup.inner, count = lookup.count;
  cpu::parallel_for(lookup.outer * count, inner, [&](int64_t begin, int64_t end) {
    const Word* table = static_cast<const Word*>(lookup.table) + begin / count * lookup.size * inner;
    Word* picked = static_cast<Word*>(lookup.picked) + begin * inner;
    for (int64_t row = begin, j = begin % count; row < end; ++row, picked += inner) {
      if (lookup.by_slice && inner > 1) {
        std::copy_n(table + lookup.index[j] * inner, inner, picked);
      } else {
        const int64_t* index = lookup.index + (lookup.by_slice ? j : row * inner);
        for (int64_t i = 0; i < inner; ++i) picked[i] = table[index[i] * inner + i];
      }
      if (++j < count) continue;
      j = 0;
      table += lookup.size * inner;
    }
  });
}

void gather_elements(const Lookup& lookup) {
  const int64_t bytes = element_size(lookup.dtype);
  if (bytes == 8) return gather_words<std::array<char, 8>>(lookup);
  if (bytes == 4) return gather_words<std::array<char, 4>>(lookup);
  bytes == 2 ? gather_words<std::array<char, 2>>(lookup) : gather_words<char>(lookup);
}

/// Threads share out the lines along the indexed dimension, so no two write one element.
template <class T>
void add_elements(const Lookup& lookup) {
  constexpr int64_t kStrip = 64;
  const int64_t inner = lookup.inner, strips = ceil_div(inner, kStrip);
  cpu::parallel_for(lookup.outer * strips, lookup.count * std::min(inner, kStrip), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t outer = task / strips, first = task % strips * kStrip, last = std::min(inner, first + kStrip);
      T* table = static_cast<T*>(lookup.table) + outer * lookup.size * inner;
      if (inner == 1) {
        const int64_t* index = lookup.index + (lookup.by_slice ? 0 : outer * lookup.count);
        const T* picked = static_cast<const T*>(lookup.picked) + outer * lookup.count;
        for (int64_t j = 0, count = lookup.count; j < count; ++j) table[index[j]] += picked[j];
        continue;
      }
      for (int64_t j = 0; j < lookup.count; ++j) {
        const int64_t row = (outer * lookup.count + j) * inner;
        for (int64_t i = first; i < last; ++i) {
          table[lookup.index[lookup.by_slice ? j : row + i] * inner + i] +=
              static_cast<const T*>(lookup.picked)[row + i];
        }
      }
    }
  });
}

void scatter_add_elements(const Lookup& lookup) {
  with_compute_type(lookup.dtype, [&]<class T>() { add_elements<T>(lookup); });
}

template <class T>
void rank_rows(const RawArray& out, const RawArray& x, bool largest) {
  const int64_t length = x.size(-1), k = out.size(-1), rows = x.numel() / length;
  const int parts = cpu::threads_for(rows, 8 * length);
  HostVector<std::pair<std::uint64_t, int64_t>> scratch(parts * length);
  const T* values = elements<T>(x);
  auto* positions = elements<int64_t>(out);
  cpu::parallel_parts(rows, parts, [&](int64_t begin, int64_t end, int part) {
    const auto ranked = scratch.begin() + part * length;
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t i = 0; i < length; ++i) ranked[i] = {sort_key(values[row * length + i], largest), i};
      k == length ? std::sort(ranked, ranked + length) : std::partial_sort(ranked, ranked + k, ranked + length);
      for (int64_t i = 0; i < k; ++i) positions[row * k + i] = ranked[i].second;
    }
  });
}

void find_best_positions(const RawArray& out, const RawArray& x, bool largest) {
  with_compute_type(x.dtype(), [&]<class T>() { rank_rows<T>(out, x, largest); });
}

}  // namespace

constinit const IndexKernels IndexKernels::cpu{gather_elements, scatter_add_elements};
constinit const SortKernels SortKernels::cpu{find_best_positions};

}  // namespace lacuna::detail
