#include <algorithm>

#include "lacuna/ops/detail/extreme_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

/// Threads share out the lines along the indexed dimension, so no two write one element.
template <class T, bool kLargest>
void keep_best(const Lookup& lookup) {
  constexpr int64_t kStrip = 64;
  const int64_t inner = lookup.inner, strips = ceil_div(inner, kStrip);
  cpu::parallel_for(lookup.outer * strips, lookup.count * std::min(inner, kStrip), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t outer = task / strips, first = task % strips * kStrip, last = std::min(inner, first + kStrip);
      T* table = static_cast<T*>(lookup.table) + outer * lookup.size * inner;
      for (int64_t j = 0; j < lookup.count; ++j) {
        const int64_t row = (outer * lookup.count + j) * inner;
        for (int64_t i = first; i < last; ++i) {
          T& best = table[lookup.index[lookup.by_slice ? j : row + i] * inner + i];
          const T value = static_cast<const T*>(lookup.picked)[row + i];
          // This compiles to one instruction, where a branch would be mispredicted. It keeps a NaN that is there.
          best = kLargest ? std::max(best, value) : std::min(best, value);
          if (std::isnan(value)) best = value;
        }
      }
    }
  });
}

void scatter_extremes(const Lookup& lookup, bool largest) {
  with_compute_type(lookup.dtype,
                    [&]<class T>() { largest ? keep_best<T, true>(lookup) : keep_best<T, false>(lookup); });
}

}  // namespace

constinit const ExtremeKernels ExtremeKernels::cpu{scatter_extremes};

}  // namespace lacuna::detail
