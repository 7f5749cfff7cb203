#include <array>
#include <cstring>

#include "lacuna/ops/detail/window_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/windows.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

/// Calls body(row, image, y) in parallel, for `count` rows of images that have `height` each.
template <class Body>
HWY_INLINE void for_rows(int64_t first, int64_t count, int height, int64_t cost, const Body& body) {
  cpu::parallel_for(count, cost, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t row = first + begin; row < first + end; ++row) body(row, row / height, static_cast<int>(row % height));
  });
}

void unfold(const Windows& windows, const void* images, const Patches& patches) {
  const int64_t pixel = windows.inner * element_size(windows.dtype), line = windows.x.size * pixel,
                row_bytes = line * windows.x.out * windows.y.size;
  for_rows(patches.first_row, patches.rows, windows.y.out, row_bytes / 16,
           [&](int64_t row, int64_t image, int y) HWY_ATTR {
             const Windows w = windows;
             auto* to = static_cast<std::byte*>(patches.data) + (row - patches.first_row) * row_bytes;
             for (int x = 0; x < w.x.out; ++x) {
               const bool is_whole = w.x.dilation == 1 && w.x.input_at(x, 0) >= 0 && w.x.input_at(x, w.x.size - 1) >= 0;
               const int64_t length = is_whole ? line : pixel;
               for (int down = 0; down < w.y.size; ++down) {
                 for (int across = 0; across < (is_whole ? 1 : w.x.size); ++across, to += length) {
                   const int from_y = w.y.input_at(y, down), from_x = w.x.input_at(x, across);
                   const int64_t at = ((image * w.y.in + from_y) * w.x.in + from_x) * pixel;
                   from_y < 0 || from_x < 0 ? std::memset(to, 0, length)
                                            : std::memcpy(to, static_cast<const std::byte*>(images) + at, length);
                 }
               }
             }
           });
}

template <class T>
void fold_rows(const Windows& w, const Patches& patches, T* images, int64_t first_row, int64_t rows) {
  const int64_t inner = w.inner, patch = inner * w.y.size * w.x.size;
  for_rows(first_row, rows, w.y.in, w.x.out * patch / 4, [&](int64_t row, int64_t image, int y) HWY_ATTR {
    T* own = images + row * w.x.in * inner;
    std::fill_n(own, w.x.in * inner, 0);
    for (int down = 0; down < w.y.size; ++down) {
      const int from_y = w.y.output_at(y, down);
      if (from_y < 0) continue;
      const T* line = static_cast<const T*>(patches.data) +
                      (image * w.y.out + from_y - patches.first_row) * w.x.out * patch + down * inner * w.x.size;
      for (int across = 0; across < w.x.size; ++across) {
        for (int x = w.x.outputs_before(0, across), end = w.x.outputs_before(w.x.in, across); x < end; ++x) {
          T* to = own + w.x.input_at(x, across) * inner;
          const T* from = line + x * patch + across * inner;
          for_spans<T>(inner, [&](auto span) HWY_ATTR { span.store(to, span.load(to) + span.load(from)); });
        }
      }
    }
  });
}

void fold(const Windows& w, const Patches& patches, void* images, int64_t first_row, int64_t rows) {
  with_real_type(w.dtype, [&]<class T>() HWY_ATTR { fold_rows(w, patches, static_cast<T*>(images), first_row, rows); });
}

/// So many neighbouring pixels share each load of the filter, and their sums stay in registers.
constexpr int kPixels = 8;

template <class T>
struct Sums : std::array<Vec<T>, kPixels> {
  template <class Span>
  HWY_INLINE Sums(Span span, const T* bias) {
    HWY_UNROLL(8)
    for (Vec<T>& total : *this) total = bias == nullptr ? splat<T>(0) : span.load(bias);
  }

  template <class Span>
  HWY_INLINE void store(Span span, T* to, int64_t apart, int count) const {
    HWY_UNROLL(8)
    for (int k = 0; k < kPixels; ++k) {
      if (k < count) span.store(to + k * apart, (*this)[k]);
    }
  }
};

template <class T, bool kIsAdjoint>
struct NarrowConvolution {
  static int source(const Slide& axis, int at, int tap) {
    return kIsAdjoint ? axis.output_at(at, tap) : axis.input_at(at, tap);
  }
  static int length_read(const Slide& axis) { return kIsAdjoint ? axis.out : axis.in; }
  static int length_written(const Slide& axis) { return kIsAdjoint ? axis.in : axis.out; }

  /// Adds what one row that is read gives to the pixels from x on. Away from the edges they read evenly spaced ones.
  template <class Span>
  HWY_INLINE void add_row(Span span, const T* row, const T* weights, int x, int count, Vec<T>* totals) const {
    const int64_t step = (kIsAdjoint ? 1 : w.x.stride) * read;
    const bool may_be_even = count == kPixels && (!kIsAdjoint || w.x.stride == 1);
    for (int tap = 0; tap < w.x.size; ++tap) {
      const int first = source(w.x, x, tap);
      const bool is_even = may_be_even && first >= 0 && source(w.x, x + kPixels - 1, tap) >= 0;
      for (int64_t in = 0; in < read; in += w.inner, weights += written) {
        const Vec<T> weight = span.load(weights);
        if (is_even) {
          const T* pixel = row + first * read + in;
          HWY_UNROLL(8)
          for (int k = 0; k < kPixels; ++k, pixel += step) totals[k] = hn::MulAdd(span.load(pixel), weight, totals[k]);
          continue;
        }
        HWY_UNROLL(8)
        for (int k = 0; k < kPixels; ++k) {
          const int at = k < count ? source(w.x, x + k, tap) : -1;
          if (at >= 0) totals[k] = hn::MulAdd(span.load(row + at * read + in), weight, totals[k]);
        }
      }
    }
  }

  HWY_INLINE void write_row(int64_t row, int64_t image, int y) const {
    const int width = length_written(w.x);
    for (int x = 0, count = 0; x < width; x += count) {
      count = std::min(kPixels, width - x);
      for (int64_t out = 0; out < written; out += w.inner) {
        for_spans<T>(w.inner, [&](auto span) HWY_ATTR {
          Sums<T> totals(span, bias == nullptr ? bias : bias + out);
          for (int tap = 0; tap < w.y.size; ++tap) {
            const int from_y = source(w.y, y, tap);
            if (from_y < 0) continue;
            add_row(span, from + (image * length_read(w.y) + from_y) * length_read(w.x) * read,
                    filter + tap * ins * w.x.size * written + out, x, count, totals.data());
          }
          totals.store(span, to + (row * width + x) * written + out, written, count);
        });
      }
    }
  }

  void run() const {
    const int height = length_written(w.y);
    for_rows(0, w.outer * height, height, length_written(w.x) * written * ins * w.x.size * w.y.size / 8,
             [&](int64_t row, int64_t image, int y) HWY_ATTR { NarrowConvolution(*this).write_row(row, image, y); });
  }

  Windows w;
  const T *from, *filter, *bias;
  T* to;
  int64_t ins, read, written;  ///< The last two count the elements of a pixel.
};

void convolve(const NarrowGroups& groups, bool is_adjoint, const void* from, const void* filter, const void* bias,
              void* to) {
  with_real_type(groups.windows.dtype, [&]<class T>() HWY_ATTR {
    const auto run = [&]<bool kIsAdjoint>() HWY_ATTR {
      const Windows& w = groups.windows;
      NarrowConvolution<T, kIsAdjoint>{w,
                                       static_cast<const T*>(from),
                                       static_cast<const T*>(filter),
                                       static_cast<const T*>(bias),
                                       static_cast<T*>(to),
                                       groups.ins,
                                       groups.ins * w.inner,
                                       groups.outs * w.inner}
          .run();
    };
    is_adjoint ? run.template operator()<true>() : run.template operator()<false>();
  });
}

/// A wide group's outputs go in blocks of two vectors where the registers hold the sums for both, and else of one.
template <class T>
constexpr int64_t kBlock = (HWY_MAX_BYTES >= 64 ? 2 : 1) * kLanes<T>;

constexpr int kPiece = 1024;

/// One block of one piece of a row of results. The filter is [y.size, x.size, inner, kBlock], and padding reads
/// `zeros`.
template <class T>
HWY_NOINLINE void convolve_block(const WideGroup& job, const T* image, const T* zeros, const T* filter, const T* bias,
                                 int y, int first_x, int64_t first, T* to) {
  const Windows w = job.windows;
  const auto span = [&](int64_t begin)
                        HWY_ATTR { return Span<T, false>{begin, std::clamp<int64_t>(job.outs - begin, 0, kLanes<T>)}; };
  for (int x = first_x, count = 0; x < w.x.out && x - first_x < kPiece; x += count) {
    count = std::min(kPixels, w.x.out - x);
    Sums<T> low(span(first), bias), high(span(first + kLanes<T>), bias);
    for (int down = 0; down < w.y.size; ++down) {
      const int64_t from_y = w.y.input_at(y, down);
      for (int across = 0; across < w.x.size && from_y >= 0; ++across) {
        std::array<const T*, kPixels> pixels{};
        HWY_UNROLL(8)
        for (int k = 0; k < kPixels; ++k) {
          const int at = w.x.input_at(x + std::min(k, count - 1), across);
          pixels[k] = at < 0 ? zeros : image + (from_y * w.x.in + at) * w.inner;
        }
        const T* weights = filter + (int64_t{down} * w.x.size + across) * w.inner * kBlock<T>;
        for (int64_t in = 0; in < w.inner; ++in, weights += kBlock<T>) {
          const Vec<T> of_low = hn::LoadU(Tag<T>(), weights),
                       of_high = hn::LoadU(Tag<T>(), weights + kBlock<T> - kLanes<T>);
          HWY_UNROLL(8)
          for (int k = 0; k < kPixels; ++k) {
            const Vec<T> value = splat(pixels[k][in]);
            low[k] = hn::MulAdd(value, of_low, low[k]), high[k] = hn::MulAdd(value, of_high, high[k]);
          }
        }
      }
    }
    low.store(span(first), to + x * job.outs, job.outs, count);
    if constexpr (kBlock<T> > kLanes<T>) high.store(span(first + kLanes<T>), to + x * job.outs, job.outs, count);
  }
}

bool convolve_wide(const WideGroup& given, const void* images, const void* filter, const void* bias, void* results) {
  // With more outputs, the patches take little time beside the faster dense product.
  constexpr int64_t kMostOuts = 64, kLeastIns = 8, kLeastPixels = 256;
  WideGroup job = given;
  Windows& w = job.windows;
  if (w.x.in == 1 && w.x.out == 1 && w.x.size == 1) std::swap(w.x, w.y);  // A column lies in memory as a row does.
  if (job.outs > kMostOuts || w.inner < kLeastIns || w.x.out < kPixels || job.pixels() < kLeastPixels) return false;
  with_real_type(w.dtype, [&]<class T>() HWY_ATTR {
    const int64_t patch = job.patch_size(), block = kBlock<T>;
    const Buffer blocks = Buffer::zeros({ceil_div(job.outs, block), patch, block}, w.dtype, Device::cpu()),
                 zeros = Buffer::zeros({w.inner}, w.dtype, Device::cpu());
    for (int64_t at = 0; at < patch; ++at) {
      const T* from =
          static_cast<const T*>(filter) + (job.turns_filter ? patch - w.inner - at + 2 * (at % w.inner) : at);
      for (int64_t out = 0; out < job.outs; ++out)
        elements<T>(blocks)[(out / block * patch + at) * block + out % block] = from[out * patch];
    }
    const int64_t pieces = ceil_div(w.x.out, kPiece);
    cpu::parallel_for(
        w.outer * w.y.out * pieces, w.x.out / pieces * patch * job.outs / 32, [&](int64_t begin, int64_t end) HWY_ATTR {
          for (int64_t task = begin; task < end; ++task) {
            const int64_t row = task / pieces;
            for (int64_t out = 0; out < job.outs; out += block) {
              convolve_block(job, static_cast<const T*>(images) + row / w.y.out * w.y.in * w.x.in * w.inner,
                             elements<T>(zeros), elements<T>(blocks) + out * patch, static_cast<const T*>(bias),
                             static_cast<int>(row % w.y.out), static_cast<int>(task % pieces * kPiece), out,
                             static_cast<T*>(results) + row * w.x.out * job.outs);
            }
          }
        });
  });
  return true;
}

/// Adds the sum of `count` products of two stretches to `total`.
template <class T>
HWY_INLINE void add_products(T* total, int64_t inner, const T* a, int64_t a_step, const T* b, int64_t b_step,
                             int count) {
  for_spans<T>(inner, [&](auto span) HWY_ATTR {
    Vec<T> even = splat<T>(0), odd = even;
    int64_t i = 0;
    for (; i + 1 < count; i += 2) {
      even = hn::MulAdd(span.load(a + i * a_step), span.load(b + i * b_step), even);
      odd = hn::MulAdd(span.load(a + (i + 1) * a_step), span.load(b + (i + 1) * b_step), odd);
    }
    if (i < count) even = hn::MulAdd(span.load(a + i * a_step), span.load(b + i * b_step), even);
    span.store(total, span.load(total) + (even + odd));
  });
}

/// Adds what some columns of one row of the results give to the filter's gradient.
template <class T>
void correlate_piece(const NarrowGroups& groups, const T* images, const T* results, int64_t row, int first, T* total) {
  const Windows& w = groups.windows;
  const int64_t inner = w.inner, read = groups.ins * inner, written = groups.outs * inner;
  for (int down = 0; down < w.y.size; ++down) {
    const int y = w.y.input_at(static_cast<int>(row % w.y.out), down);
    for (int across = 0; across < w.x.size; ++across, total += groups.ins * written) {
      const int begin = std::max(first, w.x.outputs_before(0, across)),
                count = std::min(w.x.outputs_before(w.x.in, across) - begin, first - begin + kCorrelatedColumns);
      if (y < 0 || count <= 0) continue;
      const T* image = images + ((row / w.y.out * w.y.in + y) * w.x.in + w.x.input_at(begin, across)) * read;
      for (int64_t in = 0; in < groups.ins; ++in) {
        for (int64_t out = 0; out < written; out += inner) {
          add_products(total + in * written + out, inner, image + in * inner, w.x.stride * read,
                       results + (row * w.x.out + begin) * written + out, written, count);
        }
      }
    }
  }
}

Buffer correlate(const NarrowGroups& groups, const void* images, const void* results) {
  constexpr int64_t kLongestSum = 256;
  const Windows& w = groups.windows;
  const int64_t per_row = ceil_div(w.x.out, kCorrelatedColumns), pieces = w.outer * w.y.out * per_row,
                size = groups.ins * groups.outs * w.inner * w.y.size * w.x.size;
  const int threads = cpu::threads_for(pieces, size * w.x.out / per_row / 8);
  const int64_t parts = round_up(ceil_div(pieces, kLongestSum), threads);
  Buffer totals = Buffer::zeros({parts, size}, w.dtype, Device::cpu());
  cpu::parallel_tasks(parts, threads, [&](int64_t part, int /*thread*/) HWY_ATTR {
    with_real_type(w.dtype, [&]<class T>() HWY_ATTR {
      for (int64_t piece = pieces * part / parts; piece < pieces * (part + 1) / parts; ++piece) {
        correlate_piece(groups, static_cast<const T*>(images), static_cast<const T*>(results), piece / per_row,
                        static_cast<int>(piece % per_row * kCorrelatedColumns), elements<T>(totals) + part * size);
      }
    });
  });
  return totals;
}

/// Like a Span, for elements that lie apart.
template <class T>
struct Spaced {
  int64_t begin, count;
  Vec<hwy::MakeSigned<T>> places;

  HWY_INLINE Vec<T> load(const T* row) const { return hn::GatherIndexN(Tag<T>(), row + begin, places, count); }
  HWY_INLINE void store(T* row, Vec<T> values) const {
    hn::ScatterIndexN(values, Tag<T>(), row + begin, places, count);
  }
};

/// Calls body(span of a row of results, span of a row of images) on all that the taps along a row pair up.
template <class T, class Body>
HWY_INLINE void for_taps_across(const Slide axis, int64_t inner, const Body& body) {
  using Index = hwy::MakeSigned<T>;
  for (int tap = 0; tap < axis.size; ++tap) {
    const int first = axis.outputs_before(0, tap), count = axis.outputs_before(axis.in, tap) - first;
    const bool is_one_run = axis.stride == 1 || inner == 1;
    for (int x = first; x < first + count; x += is_one_run ? count : 1) {
      const int64_t result = x * inner, image = axis.input_at(x, tap) * inner;
      for_spans<T>(is_one_run ? count * inner : inner, [&]<class Own>(Own span) HWY_ATTR {
        const Own own{result + span.begin, span.count};
        if (axis.stride == 1 || inner > 1) return body(own, Own{image + span.begin, span.count});
        const Vec<Index> places = hn::Iota(Tag<Index>(), 0) * splat<Index>(axis.stride);
        body(own, Spaced<T>{image + span.begin * axis.stride, span.count, places});
      });
    }
  }
}

template <class V>
HWY_INLINE auto wins(V value, V best) {
  return hn::Or(value == best, hn::IsNaN(value));
}

template <class T>
void max_pool_row(const Windows& w, const T* image, const T* votes, int y, T* best, T* ties) {
  const int64_t width = w.x.out * w.inner;
  std::fill_n(best, width, -kInfinity<T>);
  if (ties != nullptr) std::fill_n(ties, width, 0);
  for (int down = 0; down < w.y.size; ++down) {
    const int64_t line = w.y.input_at(y, down) * w.inner * w.x.in;
    if (w.y.input_at(y, down) < 0) continue;
    for_taps_across<T>(w.x, w.inner, [=](auto own, auto read) HWY_ATTR {
      const Vec<T> value = read.load(image + line), before = own.load(best),
                   after = hn::IfThenElse(hn::IsNaN(value), value, larger(before, value));
      own.store(best, after);
      if (ties == nullptr) return;
      own.store(ties,
                hn::IfThenElseZero(wins(before, after), own.load(ties)) +
                    hn::IfThenElseZero(wins(value, after), votes == nullptr ? splat<T>(1) : read.load(votes + line)));
    });
  }
}

void max_pool(const Windows& w, const void* images, const void* votes, void* results, void* ties) {
  const int64_t width = w.x.out * w.inner, area = w.inner * w.y.in * w.x.in;
  with_real_type(w.dtype, [&]<class T>() HWY_ATTR {
    for_rows(0, w.outer * w.y.out, w.y.out, width * w.x.size * w.y.size / 2,
             [&](int64_t row, int64_t image, int y) HWY_ATTR {
               max_pool_row(w, static_cast<const T*>(images) + image * area,
                            votes == nullptr ? nullptr : static_cast<const T*>(votes) + image * area, y,
                            static_cast<T*>(results) + row * width,
                            ties == nullptr ? nullptr : static_cast<T*>(ties) + row * width);
             });
  });
}

void max_pool_backward(const Windows& w, const void* images, const void* results, const void* ties,
                       const void* results_grad, void* images_grad) {
  const int64_t width = w.x.in * w.inner, cost = w.x.out * w.inner * w.x.size * ceil_div(w.y.size, w.y.stride);
  with_real_type(w.dtype, [&]<class T>() HWY_ATTR {
    for_rows(0, w.outer * w.y.in, w.y.in, cost, [&](int64_t row, int64_t image, int y) HWY_ATTR {
      const T* values = static_cast<const T*>(images) + row * width;
      T* total = static_cast<T*>(images_grad) + row * width;
      std::fill_n(total, width, 0);
      for (int window = w.y.first_window(y), end = w.y.end_window(y); window < end; ++window) {
        const int64_t at = (image * w.y.out + window) * w.x.out * w.inner;
        const T *best = static_cast<const T*>(results) + at, *count = static_cast<const T*>(ties),
                *grad = static_cast<const T*>(results_grad) + at;
        for_taps_across<T>(w.x, w.inner, [&](auto result, auto own) HWY_ATTR {
          const auto is_winner = wins(own.load(values), result.load(best));
          const Vec<T> share = count == nullptr ? result.load(grad) : result.load(grad) / result.load(count + at);
          own.store(total, own.load(total) + hn::IfThenElseZero(is_winner, share));
        });
      }
    });
  });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const WindowKernels WindowKernels::cpu{LACUNA_BEST_TARGET(unfold),   LACUNA_BEST_TARGET(fold),
                                                 LACUNA_BEST_TARGET(convolve), LACUNA_BEST_TARGET(correlate),
                                                 LACUNA_BEST_TARGET(max_pool), LACUNA_BEST_TARGET(max_pool_backward)};
constinit const PatchlessKernels PatchlessKernels::cpu{
    LACUNA_BEST_TARGET(convolve_wide),
    [](const WideGroup& /*group*/, const void* /*images*/, const void* /*results*/) { return Buffer(); }};

}  // namespace lacuna::detail
#endif
