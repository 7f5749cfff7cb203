#include <algorithm>
#include <array>

#include "lacuna/ops/detail/reduce_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/reduce.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

// One pass reduces pieces of this many steps, and the next reduces their results. Rounding errors then grow with the
// logarithm of the length, and the result does not depend on the number of threads.
constexpr int64_t kSteps = 128;

template <class V>
HWY_INLINE V combine_lanes(Combine how, V a, V b) {
  if (how == Combine::sum) return a + b;
  const V best = hn::IfThenElse(how == Combine::max ? b > a : b < a, b, a);
  if constexpr (hwy::IsFloat<hn::TFromV<V>>()) return hn::IfThenElse(hn::IsNaN(b), b, best);
  return best;
}

/// Only sums widen, so `fill` is then 0.
template <class T, class In, bool kWhole>
HWY_INLINE Vec<T> load_as(Span<T, kWhole> span, const In* row, T fill = 0) {
  if constexpr (std::is_same_v<T, In>) {
    return span.load(row, fill);
  } else {
    const hn::Rebind<In, Tag<T>> narrow;
    return hn::PromoteTo(
        Tag<T>(), kWhole ? hn::LoadU(narrow, row + span.begin) : hn::LoadN(narrow, row + span.begin, span.count));
  }
}

template <class T, class In>
T reduce_run(Combine how, const In* x, int64_t length) {
  const T identity = identity_of<T>(how);
  Vec<T> partial = splat(identity);
  for_spans<T>(length, [&](auto span) HWY_ATTR { partial = combine_lanes(how, partial, load_as(span, x, identity)); });
  if (how == Combine::sum) return sum_lanes(partial);
  std::array<T, kLanes<T>> lanes;
  hn::StoreU(partial, Tag<T>(), lanes.data());
  T result = identity;
  for (const T lane : lanes) result = combine(how, result, lane);
  return result;
}

template <class T, class In>
void reduce_rows(Combine how, T* out, const In* x, int64_t rows, int64_t width) {
  std::copy_n(x, width, out);
  for (const In* row = x + width; row < x + rows * width; row += width) {
    for_spans<T>(width,
                 [&](auto span) HWY_ATTR { span.store(out, combine_lanes(how, span.load(out), load_as(span, row))); });
  }
}

template <class T, class In = T>
Buffer reduce_pieces(Combine how, const RawArray& x) {
  const int64_t outer = x.size(0), length = x.size(1), inner = x.size(2);
  const int64_t piece = inner == 1 ? kSteps * kLanes<T> : kSteps;
  const int64_t pieces = ceil_div(length, piece);
  Buffer partial({outer, pieces, inner}, dtype_of<T>(), Device::cpu());
  const In* from = elements<In>(x);
  T* to = elements<T>(partial);
  cpu::parallel_for(outer * pieces, std::min(piece, length) * inner / 2, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % pieces * piece, count = std::min(piece, length - first);
      const In* start = from + (task / pieces * length + first) * inner;
      if (inner == 1)
        to[task] = reduce_run<T>(how, start, count);
      else
        reduce_rows(how, to + task * inner, start, count, inner);
    }
  });
  return partial;
}

Buffer reduce_middle(Combine how, const RawArray& x) {
  const Buffer partial = with_compute_type(x.dtype(), [&]<class T>() { return reduce_pieces<T>(how, x); });
  return partial.size(1) == 1 ? partial : reduce_middle(how, partial);
}

Buffer sum_middle(const RawArray& x, double divisor) {
  return with_real_type(x.dtype(), [&]<class T>() {
    Buffer sums = reduce_pieces<double, T>(Combine::sum, x);
    if (sums.size(1) > 1) sums = reduce_middle(Combine::sum, sums);
    Buffer quotients({x.size(0), x.size(2)}, x.dtype(), Device::cpu());
    cpu::parallel_for(
        sums.numel(), 1,
        [divisor, from = elements<double>(sums), to = elements<T>(quotients)](int64_t begin, int64_t end) {
          for (int64_t i = begin; i < end; ++i) to[i] = static_cast<T>(from[i] / divisor);
        });
    return quotients;
  });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

HWY_EXPORT(reduce_middle);
HWY_EXPORT(sum_middle);
constinit const ReduceKernels ReduceKernels::cpu{LACUNA_BEST_TARGET(reduce_middle), LACUNA_BEST_TARGET(sum_middle)};

}  // namespace lacuna::detail
#endif
