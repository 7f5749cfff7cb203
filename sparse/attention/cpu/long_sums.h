// Keeps sums of very many terms from drifting. It is compiled once for each instruction set, hence the toggling guard.
#if defined(LACUNA_SPARSE_CPU_LONG_SUMS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_SPARSE_CPU_LONG_SUMS_H
#undef LACUNA_SPARSE_CPU_LONG_SUMS_H
#else
#define LACUNA_SPARSE_CPU_LONG_SUMS_H
#endif

#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

/// A sum of more terms than kLongSum is kept in two parts, and carries from `recent` to `earlier` once in a stretch.
inline constexpr int64_t kLongSum = 4096, kStretch = 1024;

/// What the addition rounds away stays behind, as in Kahan's sum. `kept` first rescales the earlier part.
template <class T>
HWY_INLINE void carry(T* earlier, T* recent, Vec<T> kept) {
  const Vec<T> before = hn::LoadU(Tag<T>(), earlier) * kept, added = hn::LoadU(Tag<T>(), recent), sum = before + added;
  hn::StoreU(sum, Tag<T>(), earlier);
  hn::StoreU(hn::IfThenElseZero(hn::IsFinite(sum), added - (sum - before)), Tag<T>(), recent);
}

/// For a multiple of 16 sums.
template <class T>
void carry(T* earlier, T* recent, int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes<T>) carry(earlier + at, recent + at, splat<T>(1));
}

template <class T>
void add_earlier(const T* earlier, T* recent, int64_t count) {
  for_spans<T>(count, [&](auto span) HWY_ATTR { span.store(recent, span.load(recent) + span.load(earlier)); });
}

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
