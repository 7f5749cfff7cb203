#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <utility>

#include "lacuna/ops/detail/sort_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail {
namespace {

struct Ranked {
  bool operator<(const Ranked& other) const { return key != other.key ? key < other.key : position < other.position; }

  uint64_t key;
  int64_t position;
};

/// A radix sort, which skips the bits that all the keys share. Returns whichever of the two arrays ends up in order.
Ranked* sort_all(Ranked* items, Ranked* spare, int64_t count) {
  constexpr int kMostBits = 11;
  if (count < 32) return std::sort(items, items + count), items;
  const int bits = count < 1 << 14 ? 8 : kMostBits;
  const uint64_t mask = (1U << bits) - 1;
  uint64_t differing = 0;
  for (int64_t i = 0; i < count; ++i) differing |= items[i].key ^ items[0].key;
  std::array<int64_t, 1 << kMostBits> starts;
  for (; differing != 0; std::swap(items, spare)) {
    const int shift = std::countr_zero(differing);
    differing &= ~(mask << shift);
    std::fill_n(starts.begin(), mask + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++starts[items[i].key >> shift & mask];
    std::exclusive_scan(starts.begin(), starts.begin() + (1 << bits), starts.begin(), int64_t{0});
    for (int64_t i = 0; i < count; ++i) spare[starts[items[i].key >> shift & mask]++] = items[i];
  }
  return items;
}

/// Few elements beat the k-th best so far. Those that do are put in their place at once if k is small. Otherwise they
/// collect until there are 2 k, of which the best are kept.
template <class T>
Ranked* sort_best(Ranked* items, const T* row, int64_t length, int64_t k, bool largest) {
  const bool inserts = k <= 32;
  int64_t count = 0;
  for (int64_t i = 0; i < length; ++i) {
    if (count == 2 * k) std::nth_element(items, items + k - 1, items + count), count = k;
    if (i >= (inserts ? k : 2 * k)) {
      const T bar = row[items[k - 1].position];
      const T* next = largest ? std::find_if(row + i, row + length, [bar](T x) { return !(x <= bar); })
                              : std::find_if(row + i, row + length, [bar](T x) { return !(x >= bar); });
      i = next - row;
      if (i == length) break;
    }
    const Ranked item{sort_key(row[i], largest), i};
    int64_t at = count++;
    for (; inserts && at > 0 && item.key < items[at - 1].key; --at) items[at] = items[at - 1];
    items[at] = item;
    if (inserts) count = std::min(count, k);
  }
  if (!inserts) std::partial_sort(items, items + k, items + count);
  return items;
}

template <class T>
void rank_rows(const RawArray& out, const RawArray& x, bool largest) {
  const int64_t length = x.size(-1), k = out.size(-1), rows = x.numel() / length;
  constexpr int64_t kApart = 8;  // So that no two threads share a line of the cache.
  const bool wants_few = k <= 16 || 16 * k < length;
  const int parts = cpu::threads_for(rows, (wants_few ? 2 : 8) * length);
  const Buffer scratch({parts, 2 * (wants_few ? k : length) + kApart, sizeof(Ranked)}, DType::u8, Device::cpu());
  cpu::parallel_parts(rows, parts, [&](int64_t begin, int64_t end, int part) {
    Ranked* items = elements<Ranked>(scratch) + part * scratch.size(1);
    for (int64_t at = begin; at < end; ++at) {
      const T* row = elements<T>(x) + at * length;
      for (int64_t i = 0; !wants_few && i < length; ++i) items[i] = {sort_key(row[i], largest), i};
      const Ranked* sorted =
          wants_few ? sort_best(items, row, length, k, largest) : sort_all(items, items + length, length);
      std::transform(sorted, sorted + k, elements<int64_t>(out) + at * k,
                     [](const Ranked& item) { return item.position; });
    }
  });
}

void find_best_positions(const RawArray& out, const RawArray& x, bool largest) {
  with_compute_type(x.dtype(), [&]<class T>() { rank_rows<T>(out, x, largest); });
}

}  // namespace

constinit const SortKernels SortKernels::cpu{find_best_positions};

}  // namespace lacuna::detail
