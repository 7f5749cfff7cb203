// Sums along a row that do not drift. It is compiled once for each instruction set, hence the toggling guard.
#if defined(LACUNA_OPS_CPU_ROW_SUMS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_OPS_CPU_ROW_SUMS_H
#undef LACUNA_OPS_CPU_ROW_SUMS_H
#else
#define LACUNA_OPS_CPU_ROW_SUMS_H
#endif

#include <algorithm>
#include <array>

#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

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
