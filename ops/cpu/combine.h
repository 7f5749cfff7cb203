// Sums and extremes on vectors. It is compiled once for each instruction set, hence the toggling guard.
#if defined(LACUNA_OPS_CPU_COMBINE_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_OPS_CPU_COMBINE_H
#undef LACUNA_OPS_CPU_COMBINE_H
#else
#define LACUNA_OPS_CPU_COMBINE_H
#endif

#include <algorithm>
#include <array>
#include <limits>

#include "lacuna/ops/detail/reduce_kernels.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

template <class V>
HWY_INLINE V combine_lanes(Combine how, V a, V b) {
  if (how == Combine::sum) return a + b;
  const V best = hn::IfThenElse(how == Combine::max ? b > a : b < a, b, a);
  if constexpr (hwy::IsFloat<hn::TFromV<V>>()) return hn::IfThenElse(hn::IsNaN(b), b, best);
  return best;
}

/// The order follows from the length alone, so a row comes to the same in every kernel.
template <class T, class In>
HWY_INLINE T reduce_run(Combine how, const In* x, int64_t length) {
  const T identity = identity_of<T>(how);
  Vec<T> partial = splat(identity);
  if (how == Combine::sum) {
    if (length <= 4) return (T(x[0]) + (length > 1 ? x[1] : 0)) + (T(length > 2 ? x[2] : 0) + (length > 3 ? x[3] : 0));
    for_spans<T>(length, [&](auto span) HWY_ATTR { partial += load_as(span, x); });
    return sum_lanes(partial);
  }
  auto is_nan = hn::MaskFalse(Tag<T>());
  for_spans<T>(length, [&](auto span) HWY_ATTR {
    const Vec<T> values = load_as(span, x, identity);
    partial = how == Combine::max ? hn::Max(partial, values) : hn::Min(partial, values);
    if constexpr (std::is_floating_point_v<T>) is_nan = hn::Or(is_nan, hn::IsNaN(values));
  });
  if (!hn::AllFalse(Tag<T>(), is_nan)) return std::numeric_limits<T>::quiet_NaN();
  return how == Combine::max ? hn::ReduceMax(Tag<T>(), partial) : hn::ReduceMin(Tag<T>(), partial);
}

/// Combines each of the rows into `totals`.
template <class T, class In>
void combine_rows(Combine how, T* totals, const In* x, int64_t rows, int64_t width) {
  // With few totals, each row would wait for those of the one before to come back from memory.
  if (width <= 4 * kLanes<T> && rows <= 64 && how == Combine::sum) {
    return for_spans<T>(width, [&](auto span) HWY_ATTR {
      Vec<T> sums = span.load(totals);
      for (int64_t row = 0; row < rows; ++row) sums = combine_lanes(Combine::sum, sums, load_as(span, x + row * width));
      span.store(totals, sums);
    });
  }
  for (const In* row = x; row < x + rows * width; row += width) {
    for_spans<T>(width, [&](auto span) HWY_ATTR {
      span.store(totals, combine_lanes(how, span.load(totals), load_as(span, row)));
    });
  }
}

/// Calls add(span, first, second), which adds to either vector, along a row, and returns the two totals. A long row is
/// summed in pieces, or its later terms would be lost in rounding.
template <class T, class Add>
HWY_INLINE std::array<T, 2> row_sums(int64_t width, const Add& add) {
  constexpr int64_t kPiece = 128 * kLanes<T>;
  std::array<double, 2> totals{};
  for (int64_t begin = 0; begin < width; begin += kPiece) {
    Vec<T> first = splat<T>(0), second = first;
    for_spans<T>(std::min(kPiece, width - begin), [&](auto span) HWY_ATTR {
      span.begin += begin;
      add(span, first, second);
    });
    if (width <= kPiece) return {sum_lanes(first), sum_lanes(second)};
    totals[0] += sum_lanes(first);
    totals[1] += sum_lanes(second);
  }
  return {static_cast<T>(totals[0]), static_cast<T>(totals[1])};
}

/// Likewise for add(span, sum).
template <class T, class Add>
HWY_INLINE T row_sum(int64_t width, const Add& add) {
  return row_sums<T>(width, [&](auto span, Vec<T>& sum, Vec<T>& /*unused*/) HWY_ATTR { add(span, sum); })[0];
}

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
