#include <algorithm>
#include <cmath>

#include "lacuna/ops/detail/reduce_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/reduce.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// Highway's headers come after the one above.
#include "lacuna/ops/cpu/combine.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

// One pass reduces pieces of this many steps, and the next reduces their results. Rounding errors then grow with the
// logarithm of the length, and the result does not depend on the number of threads.
constexpr int64_t kSteps = 128;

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
      const int64_t line = pieces == 1 ? task : task / pieces, first = (task - line * pieces) * piece;
      const int64_t count = std::min(piece, length - first);
      const In* start = from + (line * length + first) * inner;
      if (inner == 1) {
        to[task] = reduce_run<T>(how, start, count);
      } else {
        std::copy_n(start, inner, to + task * inner);
        combine_rows(how, to + task * inner, start + inner, count - 1, inner);
      }
    }
  });
  return partial;
}

Buffer reduce_middle(Combine how, const RawArray& x) {
  const Buffer partial = x.dtype() == DType::boolean
                             ? reduce_pieces<int64_t, std::uint8_t>(how, x)
                             : with_compute_type(x.dtype(), [&]<class T>() { return reduce_pieces<T>(how, x); });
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

/// `best` is a NaN if the row has one.
template <class T>
int64_t first_place(const T* row, int64_t length, T best) {
  if (std::isnan(best)) return std::find_if(row, row + length, [](T x) { return std::isnan(x); }) - row;
  int64_t at = 0;
  while (at + kLanes<T> < length && hn::AllFalse(Tag<T>(), hn::LoadU(Tag<T>(), row + at) == splat(best)))
    at += kLanes<T>;
  return std::find(row + at, row + length, best) - row;
}

/// Likewise for some columns.
template <class T>
void first_places(int64_t* out, const T* x, const T* best, int64_t length, int64_t inner, int64_t width) {
  for (int64_t row = length - 1; row >= 0; --row) {
    const T* values = x + row * inner;
    for_spans<T>(width, [&](auto span) HWY_ATTR {
      const Vec<T> own = span.load(values);
      auto may_win = own == span.load(best);
      if constexpr (std::is_floating_point_v<T>) may_win = hn::Or(may_win, hn::IsNaN(own));
      if (hn::AllFalse(Tag<T>(), may_win)) return;
      for (int64_t i = span.begin; i < span.begin + span.count; ++i)
        out[i] = values[i] == best[i] || std::isnan(values[i]) ? row : out[i];
    });
  }
}

Buffer find_extremes(Combine how, const RawArray& x) {
  constexpr int64_t kStrip = 512;
  const int64_t length = x.size(1), inner = x.size(2), strips = ceil_div(inner, kStrip);
  const Buffer extremes = reduce_middle(how, x);
  Buffer places = Buffer::zeros({x.size(0), inner}, DType::i64, Device::cpu());
  with_compute_type(x.dtype(), [&]<class T>() {
    cpu::parallel_for(x.size(0) * strips, length * std::min(inner, kStrip) / 2, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t column = task % strips * kStrip, at = task / strips * inner + column;
        const T *lines = elements<T>(x) + task / strips * length * inner + column, *best = elements<T>(extremes) + at;
        if (inner == 1)
          elements<int64_t>(places)[at] = first_place(lines, length, *best);
        else
          first_places(elements<int64_t>(places) + at, lines, best, length, inner, std::min(kStrip, inner - column));
      }
    });
  });
  return places;
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const ReduceKernels ReduceKernels::cpu{LACUNA_BEST_TARGET(reduce_middle), LACUNA_BEST_TARGET(sum_middle),
                                                 LACUNA_BEST_TARGET(find_extremes)};

}  // namespace lacuna::detail
#endif
