#include "lacuna/ops/detail/resize_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"
#include "lacuna/tensor/detail/allocator.h"

#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/resize.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

/// The taps of every element along one axis.
template <class T>
struct TapTable {
  using Index = hwy::MakeSigned<T>;

  explicit TapTable(const Resizing& axis)
      : size(axis.to()), counts(size), firsts(size), weights(size * axis.most_taps()) {
    for (int at = 0; at < size; ++at) {
      const Taps taps = axis.taps(at, &weights[at]);
      firsts[at] = taps.count == 0 ? 0 : taps.first, counts[at] = taps.count;
      most = std::max(most, taps.count);
    }
  }

  bool is_copy(int64_t at) const { return counts[at] == 1 && weights[at] == 1; }
  bool repeats(int64_t at) const {
    return at > 0 && counts[at] == 1 && counts[at - 1] == 1 && firsts[at] == firsts[at - 1] &&
           weights[at] == weights[at - 1];
  }

  /// One element of the axis, where each is `width` numbers.
  HWY_INLINE void mix(int64_t at, const T* from, T* to, int64_t width) const {
    const int count = counts[at];
    if (count == 0) return static_cast<void>(std::fill_n(to, width, 0));
    const T *first = from + firsts[at] * width, *own = &weights[at];
    for_spans<T>(width, [&, apart = size](auto span) HWY_ATTR {
      Vec<T> total = splat(own[0]) * span.load(first);
      for (int tap = 1; tap < count; ++tap)
        total = hn::MulAdd(splat(own[tap * apart]), span.load(first + tap * width), total);
      span.store(to, total);
    });
  }

  /// The whole axis, where each element is one number.
  HWY_INLINE void mix_numbers(const T* from, int length, T* to) const {
    for_spans<T>(size, [&, own = weights.data(), apart = size, taps = most](auto span) HWY_ATTR {
      const Vec<Index> first = hn::LoadN(Tag<Index>(), firsts.data() + span.begin, span.count);
      Vec<T> weight = span.load(own);
      Vec<T> total = hn::IfThenElseZero(weight != splat<T>(0), weight * hn::GatherIndex(Tag<T>(), from, first));
      for (int tap = 1; tap < taps; ++tap) {
        const Vec<T> value =
            hn::GatherIndex(Tag<T>(), from, hn::Min(first + splat<Index>(tap), splat<Index>(length - 1)));
        weight = span.load(own + tap * apart);
        total = hn::IfThenElse(weight != splat<T>(0), hn::MulAdd(weight, value, total), total);
      }
      span.store(to, total);
    });
  }

  int64_t size;
  int most = 0;
  HostVector<int> counts;
  HostVector<Index> firsts;
  HostVector<T> weights;  ///< [taps, size], with zeros past an element's count.
};

/// A row of the result is first mixed from the rows that it reads, and then along itself.
template <class T>
void resize_rows(const Resize& job, const T* from, T* to) {
  const TapTable<T> down(job.y), across(job.x);
  const int64_t rows = job.outer * down.size, read = job.x.from() * job.inner, written = across.size * job.inner;
  const int parts = cpu::threads_for(rows, (read * down.most + written * across.most) / 2);
  const int64_t pitch = round_up(read, 64) + 64;  // Threads keep off each other's cache lines.
  HostVector<T> scratch(parts * pitch);
  cpu::parallel_parts(rows, parts, [&](int64_t begin, int64_t end, int part) HWY_ATTR {
    const T* image = from + begin / down.size * job.y.from() * read;
    for (int64_t row = begin, y = begin % down.size; row < end; ++row, ++y) {
      if (y == down.size) y = 0, image += job.y.from() * read;
      T* out = to + row * written;
      if (row > begin && down.repeats(y)) {
        std::copy_n(out - written, written, out);
        continue;
      }
      const T* mixed = down.is_copy(y) ? image + down.firsts[y] * read : &scratch[part * pitch];
      if (!down.is_copy(y)) down.mix(y, image, &scratch[part * pitch], read);
      if (job.inner == 1) across.mix_numbers(mixed, job.x.from(), out);
      for (int64_t x = 0; job.inner > 1 && x < across.size; ++x) across.mix(x, mixed, out + x * job.inner, job.inner);
    }
  });
}

void resize(const Resize& job, const void* from, void* to) {
  with_real_type(job.dtype,
                 [&]<class T>() HWY_ATTR { resize_rows(job, static_cast<const T*>(from), static_cast<T*>(to)); });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const ResizeKernels ResizeKernels::cpu{LACUNA_BEST_TARGET(resize)};

}  // namespace lacuna::detail
#endif
