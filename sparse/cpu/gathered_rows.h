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

/// out[i] = x . rows[i]. The width is a multiple of 16.
template <class T>
HWY_INLINE void dot_rows(T* out, const T* x, const T* const* rows, int count, int64_t width) {
  const Tag<T> tag;
  for (int i = 0; i < count; ++i) {
    const T* row = rows[i];
    Vec<T> sums = hn::Zero(tag);
    for (int64_t at = 0; at < width; at += kLanes<T>)
      sums = hn::MulAdd(hn::LoadU(tag, x + at), hn::LoadU(tag, row + at), sums);
    out[i] = sum_lanes(sums);
  }
}

template <int kVectors, class T>
HWY_INLINE void add_row_strips(T* out, T kept, const T* weights, const T* const* rows, int count, int64_t& at,
                               int64_t width) {
  const Tag<T> tag;
  for (; at + kVectors * kLanes<T> <= width; at += kVectors * kLanes<T>) {
    Vec<T> sums[kVectors];
    HWY_UNROLL(4)
    for (int j = 0; j < kVectors; ++j) sums[j] = hn::Zero(tag);
    for (int i = 0; i < count; ++i) {
      const Vec<T> weight = splat(weights[i]);
      HWY_UNROLL(4)
      for (int j = 0; j < kVectors; ++j)
        sums[j] = hn::MulAdd(weight, hn::LoadU(tag, rows[i] + at + j * kLanes<T>), sums[j]);
    }
    HWY_UNROLL(4)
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
  add_row_strips<4>(out, kept, weights, rows, count, at, width);
  add_row_strips<2>(out, kept, weights, rows, count, at, width);
  add_row_strips<1>(out, kept, weights, rows, count, at, width);
}

/// Starts a row on its way into the cache, so that the misses of many rows overlap.
template <class T>
HWY_INLINE void prefetch_row(const T* row, int64_t width) {
  constexpr int64_t kLine = 64 / sizeof(T);
  for (int64_t at = 0; at < width && at < 4 * kLine; at += kLine) __builtin_prefetch(row + at);
}

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
