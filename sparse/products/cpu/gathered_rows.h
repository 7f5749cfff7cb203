// Products with rows that lie anywhere in memory. It is compiled once for each instruction set, hence the toggling
// guard.
#if defined(LACUNA_SPARSE_CPU_GATHERED_ROWS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_SPARSE_CPU_GATHERED_ROWS_H
#undef LACUNA_SPARSE_CPU_GATHERED_ROWS_H
#else
#define LACUNA_SPARSE_CPU_GATHERED_ROWS_H
#endif

#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

/// With a part for each lane, lane i of the result is the sum of parts[i]. This takes a third of the shuffles of
/// separate sums, and adds in the same order whichever lane a part has.
template <int kCount, class V>
HWY_INLINE V summed_pairwise(const V* parts) {
  if constexpr (kCount == 1) {
    return parts[0];
  } else {
    const V low = summed_pairwise<kCount / 2>(parts), high = summed_pairwise<kCount / 2>(parts + kCount / 2);
    return even_lanes(low, high) + odd_lanes(low, high);
  }
}

/// Lane i is x . rows[i]. The width is a multiple of 16.
template <class T>
HWY_INLINE Vec<T> dot_rows(const T* x, const T* const* rows, int64_t width) {
  const Tag<T> tag;
  Vec<T> sums[kLanes<T>];
  HWY_UNROLL(16)
  for (int i = 0; i < kLanes<T>; ++i) sums[i] = hn::LoadU(tag, x) * hn::LoadU(tag, rows[i]);
  for (int64_t at = kLanes<T>; at < width; at += kLanes<T>) {
    const Vec<T> part = hn::LoadU(tag, x + at);
    HWY_UNROLL(16)
    for (int i = 0; i < kLanes<T>; ++i) sums[i] = hn::MulAdd(part, hn::LoadU(tag, rows[i] + at), sums[i]);
  }
  return summed_pairwise<kLanes<T>>(sums);
}

template <int kVectors, class T>
HWY_INLINE void add_row_strips(T* out, T kept, const T* weights, const T* const* rows, int count, int64_t& at,
                               int64_t width) {
  const Tag<T> tag;
  for (; at + kVectors * kLanes<T> <= width; at += kVectors * kLanes<T>) {
    Vec<T> sums[kVectors];
    HWY_UNROLL(8)
    for (int j = 0; j < kVectors; ++j) sums[j] = hn::Zero(tag);
    for (int i = 0; i < count; ++i) {
      const Vec<T> weight = splat(weights[i]);
      HWY_UNROLL(8)
      for (int j = 0; j < kVectors; ++j)
        sums[j] = hn::MulAdd(weight, hn::LoadU(tag, rows[i] + at + j * kLanes<T>), sums[j]);
    }
    HWY_UNROLL(8)
    for (int j = 0; j < kVectors; ++j) {
      T* place = out + at + j * kLanes<T>;
      hn::StoreU(hn::MulAdd(hn::LoadU(tag, place), splat(kept), sums[j]), tag, place);
    }
  }
}

/// out = kept * out + the sum of weights[i] * rows[i]. The width is a multiple of 16.
template <class T>
HWY_INLINE void add_rows(T* out, T kept, const T* weights, const T* const* rows, int count, int64_t width) {
  int64_t at = 0;
  add_row_strips<8>(out, kept, weights, rows, count, at, width);
  add_row_strips<4>(out, kept, weights, rows, count, at, width);
  add_row_strips<2>(out, kept, weights, rows, count, at, width);
  add_row_strips<1>(out, kept, weights, rows, count, at, width);
}

/// out += weight * row. The width is a multiple of 16.
template <class T>
HWY_INLINE void add_scaled(T* out, T weight, const T* row, int64_t width) {
  const Tag<T> tag;
  const auto add = [&](int64_t at) HWY_ATTR {
    hn::StoreU(hn::MulAdd(splat(weight), hn::LoadU(tag, row + at), hn::LoadU(tag, out + at)), tag, out + at);
  };
  int64_t at = 0;
  for (; at + 8 * kLanes<T> <= width; at += 8 * kLanes<T>) {
    HWY_UNROLL(8)
    for (int j = 0; j < 8; ++j) add(at + j * kLanes<T>);
  }
  for (; at < width; at += kLanes<T>) add(at);
}

/// Starts a row on its way into the cache, so that the misses of many rows overlap. The processor adds the neighbouring
/// lines.
template <class T>
HWY_INLINE void prefetch_row(const T* row, int64_t width) {
  constexpr int64_t kLine = 64 / sizeof(T);
  __builtin_prefetch(row);
  if (width > 2 * kLine) __builtin_prefetch(row + 2 * kLine);
  asm volatile("");  // GCC takes a function that only prefetches for one with no effect, and drops its calls.
}

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
