#include <algorithm>

#include "lacuna/ops/detail/scaled_index_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"
#include "lacuna/tensor/detail/allocator.h"

#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/scaled_index.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

/// out = base + scaling * row, where a null base is nothing.
template <class T>
void move_row(T* out, const T* base, const T* row, int64_t width, const SliceScaling& scaling) {
  const T* values = static_cast<const T*>(scaling.values);
  const int64_t period = values == nullptr ? width : scaling.period;
  for (int64_t at = 0; at < width; at += period) {
    for_spans<T>(period, [&](auto span) HWY_ATTR {
      const Vec<T> alpha = splat(static_cast<T>(scaling.alpha)),
                   moved = span.load(row + at) * (values == nullptr ? alpha : alpha * span.load(values));
      span.store(out + at, base == nullptr ? moved : moved + span.load(base + at));
    });
  }
}

template <class T>
void take_rows(const SliceJob& job, const SliceScaling& scaling) {
  cpu::parallel_for(job.count, job.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      move_row<T>(static_cast<T*>(job.picked) + i * job.width, nullptr,
                  static_cast<T*>(job.table) + job.index[i] * job.width, job.width, scaling);
  });
}

template <class T>
void add_rows(const SliceJob& job, const SliceScaling& scaling) {
  // Each row's slices form a list, so that one thread adds them all.
  HostVector<int64_t> first(job.rows, -1), next(job.count);
  for (int64_t i = job.count - 1; i >= 0; --i) next[i] = std::exchange(first[job.index[i]], i);
  cpu::parallel_for(job.rows, job.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      T* out = static_cast<T*>(job.table) + row * job.width;
      const T* base = job.base == nullptr ? nullptr : static_cast<const T*>(job.base) + row * job.width;
      for (int64_t i = first[row]; i >= 0; i = next[i], base = out)
        move_row(out, base, static_cast<T*>(job.picked) + i * job.width, job.width, scaling);
      if (base == nullptr)
        std::fill_n(out, job.width, 0);
      else if (base != out)
        std::copy_n(base, job.width, out);
    }
  });
}

template <class T>
void add_products(T* sums, const T* a, const T* b, int64_t count, T alpha) {
  for_spans<T>(count, [&](auto span) HWY_ATTR {
    span.store(sums, hn::MulAdd(span.load(a) * splat(alpha), span.load(b), span.load(sums)));
  });
}

void take_slices(std::span<const SliceJob> jobs, const SliceScaling& scaling) {
  for (const SliceJob& job : jobs) with_real_type(scaling.dtype, [&]<class T>() { take_rows<T>(job, scaling); });
}

void add_slices(std::span<const SliceJob> jobs, const SliceScaling& scaling) {
  for (const SliceJob& job : jobs) with_real_type(scaling.dtype, [&]<class T>() { add_rows<T>(job, scaling); });
}

Buffer correlate_slices(const SliceJob& job, const SliceScaling& scaling, const void* source) {
  constexpr int64_t kPeriodsPerPart = 128;
  const int64_t period = scaling.period, per_row = job.width / period, periods = job.count * per_row;
  Buffer parts = Buffer::zeros({ceil_div(periods, kPeriodsPerPart), period}, scaling.dtype, Device::cpu());
  with_real_type(scaling.dtype, [&]<class T>() {
    T* sums = elements<T>(parts);
    cpu::parallel_for(parts.size(0), kPeriodsPerPart * period, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * kPeriodsPerPart; at < std::min(periods, end * kPeriodsPerPart); ++at) {
        const T* row = static_cast<T*>(job.table) + job.index[at / per_row] * job.width + at % per_row * period;
        move_row<T>(static_cast<T*>(job.picked) + at * period, nullptr, row, period, scaling);
        add_products(sums + at / kPeriodsPerPart * period, row, static_cast<const T*>(source) + at * period, period,
                     static_cast<T>(scaling.alpha));
      }
    });
  });
  return parts;
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const SliceKernels SliceKernels::cpu{LACUNA_BEST_TARGET(take_slices), LACUNA_BEST_TARGET(add_slices),
                                               LACUNA_BEST_TARGET(correlate_slices)};

}  // namespace lacuna::detail
#endif
