#include "lacuna/ops/detail/distance_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/distances.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

template <class T>
void finish_row(const Distances& job, int64_t row) {
  const int64_t first = row / job.m * job.n;
  const T* b_squares = static_cast<const T*>(job.b_squares) + first;
  T* out = static_cast<T*>(job.products) + row * job.n;
  for_spans<T>(job.n, [&](auto span) HWY_ATTR {
    const Vec<T> both = splat(static_cast<const T*>(job.a_squares)[row]) + span.load(b_squares),
                 found = hn::NegMulAdd(splat<T>(2), span.load(out), both);
    const auto is_sound = hn::And(
        found > hn::MulAdd(both, splat<T>(Distances::kLeastShare), splat(Distances::kLeast<T>)), hn::IsFinite(found));
    span.store(out, hn::IfThenElse(is_sound, hn::Sqrt(found), splat<T>(-1)));
    if (hn::AllTrue(Tag<T>(), is_sound)) return;
    for (int64_t column = span.begin; column < span.begin + span.count; ++column) {
      if (out[column] < 0) out[column] = job.exact<T>(row, first + column);
    }
  });
}

void finish(const Distances& job) {
  cpu::parallel_for(job.batch * job.m, job.n, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t row = begin; row < end; ++row)
      (job.dtype == DType::f64 ? finish_row<double> : finish_row<float>)(job, row);
  });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {
namespace {}  // namespace

constinit const DistanceKernels DistanceKernels::cpu{LACUNA_BEST_TARGET(finish)};

}  // namespace lacuna::detail
#endif
