// How tile kernels notice a leak. It is compiled once for each instruction set, hence the toggling guard.
#if defined(LACUNA_SPARSE_CPU_ALARM_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LACUNA_SPARSE_CPU_ALARM_H
#undef LACUNA_SPARSE_CPU_ALARM_H
#else
#define LACUNA_SPARSE_CPU_ALARM_H
#endif

#include <atomic>

#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/sparse/products/cpu/small_matrices.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {

/// Raises the problem's alarm unless all of these values are finite.
inline void watch(const AttentionProblem& p, const float* values, int64_t count) {
  if (p.alarm != nullptr && !are_finite(values, count)) std::atomic_ref(*p.alarm) = kAlarm;
}

}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
