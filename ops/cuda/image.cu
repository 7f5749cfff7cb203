#include "lacuna/ops/detail/resize_kernels.h"
#include "lacuna/ops/detail/window_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// What a thread works on. Neighbouring threads have neighbouring elements.
struct Point {
  int64_t outer;
  int y, x;
  int64_t inner;
};

struct Points {
  int64_t outer, height, width, inner;

  Grid grid() const { return Grid::of_threads(outer * height * width * inner); }

  template <class Body>
  __device__ void at_own(const Body& body) const {
    // The grid has a thread for each: 2^39 points would not fit in memory.
    int64_t rest = thread_index();
    const int64_t i = inner == 1 ? 0 : take_digit(rest, inner), x = take_digit(rest, width),
                  y = height == 1 ? 0 : take_digit(rest, height);
    if (rest < outer) body(Point{rest, static_cast<int>(y), static_cast<int>(x), i});
  }
};

/// Finding a pixel's window takes more instructions than reading it, so a thread does the same in kCount planes. They
/// are channels if a pixel has enough of those, or else images. Where too few are left, threads repeat some work.
template <int kCount>
struct Planes {
  Planes(int64_t images, int64_t pixel)
      : inner(pixel),
        channels_apart(pixel % (8 * kCount) == 0 || (images < kCount && pixel % kCount == 0) ? pixel / kCount : 0),
        together(channels_apart == 0 && images >= kCount ? kCount : 1),
        outer(images) {}

  Points points(int height, int width) const {
    return {ceil_div(outer, together), height, width, channels_apart == 0 ? inner : channels_apart};
  }

  /// A thread's planes in images of some size.
  template <class T, class Real = Compute<std::remove_const_t<T>>>
  struct Own {
    __device__ Pack<Real, kCount> load(int y, int x) const {
      const T* at = first + (int64_t{y} * width + x) * inner;
      Pack<Real, kCount> values;
#pragma unroll
      for (int k = 0; k < kCount; ++k, at += apart) values[k] = convert_element<Real>(*at);
      return values;
    }
    __device__ void store(int y, int x, const Pack<Real, kCount>& values) const {
      T* at = first + (int64_t{y} * width + x) * inner;
#pragma unroll
      for (int k = 0; k < kCount; ++k, at += apart) *at = convert_element<T>(values[k]);
    }

    T* first;
    int64_t apart, inner;
    int width;
  };

  template <class T>
  __device__ Own<T> of(T* data, const Point& p, int height, int width) const {
    const int64_t area = inner * height * width;
    return {data + min(p.outer * together, outer - together) * area + p.inner, together == 1 ? channels_apart : area,
            inner, width};
  }

  int64_t inner, channels_apart, together, outer;
};

/// Calls body.operator()<T, kLanes>(), with four lanes if the stretches of `inner` elements allow loads of so many.
template <class Body>
void with_lanes(const Windows& w, std::initializer_list<const void*> arrays, const Body& body) {
  with_float_type(w.dtype, [&]<class T>() {
    if (w.inner % 4 == 0 && std::ranges::all_of(arrays, is_aligned)) return body.template operator()<T, 4>();
    body.template operator()<T, 1>();
  });
}

/// A thread copies one word of each line of a patch. Its point is a row, a column, a tap across and that word.
template <class Word>
__global__ void unfold_kernel(Windows w, Points points, const Word* images, Word* patches, int64_t first_row) {
  points.at_own([&](const Point& p) {
    int64_t image = first_row + p.outer;
    const int y = static_cast<int>(take_digit(image, w.y.out)), from_x = w.x.input_at(p.y, p.x);
    const int64_t line = w.x.size * w.inner;
    const Word* from = images + (image * w.y.in * w.x.in + from_x) * w.inner + p.inner;
    Word* to = patches + (p.outer * w.x.out + p.y) * w.y.size * line + p.x * w.inner + p.inner;
#pragma unroll 4
    for (int down = 0; down < w.y.size; ++down) {
      const int from_y = w.y.input_at(y, down);
      to[down * line] = from_y < 0 || from_x < 0 ? Word{} : __ldg(from + from_y * w.inner * w.x.in);
    }
  });
}

void unfold_rows(const Windows& windows, const void* images, const Patches& patches) {
  const int64_t bytes = windows.inner * element_size(windows.dtype);
  const auto in_words_of = [&]<class Word>() {
    if (bytes % sizeof(Word) != 0 || reinterpret_cast<std::uintptr_t>(images) % sizeof(Word) != 0) return false;
    Windows w = windows;
    w.inner = bytes / sizeof(Word);
    const Points points{patches.rows, w.x.out, w.x.size, w.inner};
    launch(unfold_kernel<Word>, points.grid(), w, points, static_cast<const Word*>(images),
           static_cast<Word*>(patches.data), patches.first_row);
    return true;
  };
  if (!in_words_of.operator()<uint4>() && !in_words_of.operator()<unsigned>()) in_words_of.operator()<unsigned short>();
}

template <class T, int kLanes>
__global__ void fold_kernel(Windows w, Points points, Patches patches, T* images, int64_t first_row) {
  points.at_own([&](const Point& p) {
    int64_t image = first_row + p.outer;
    const int y = static_cast<int>(take_digit(image, w.y.in));
    Pack<Compute<T>, kLanes> total{};
    for (int down = 0; down < w.y.size; ++down) {
      const int from_y = w.y.output_at(y, down);
      if (from_y < 0) continue;
      const int64_t row = (image * w.y.out + from_y - patches.first_row) * w.x.out;
#pragma unroll 3
      for (int across = 0; across < w.x.size; ++across) {
        const int from_x = w.x.output_at(p.x, across);
        if (from_x < 0) continue;
        const int64_t tap = ((row + from_x) * w.y.size + down) * w.x.size + across;
        const auto part = load_pack<kLanes>(static_cast<const T*>(patches.data) + tap * w.inner + p.inner * kLanes);
#pragma unroll
        for (int i = 0; i < kLanes; ++i) total[i] += part[i];
      }
    }
    store_pack(images + ((first_row + p.outer) * w.x.in + p.x) * w.inner + p.inner * kLanes, total);
  });
}

void fold_rows(const Windows& w, const Patches& patches, void* images, int64_t first_row, int64_t rows) {
  with_lanes(w, {}, [&]<class T, int kLanes>() {
    const Points points{rows, 1, w.x.in, w.inner / kLanes};
    launch(fold_kernel<T, kLanes>, points.grid(), w, points, patches, static_cast<T*>(images), first_row);
  });
}

/// Evenly spaced pixels of one row, held in registers, with zeros beyond its ends. Places wrap round, so that those
/// past the last one that counts do no harm.
template <class T, int kLanes, int kCount>
struct Pixels {
  /// With a `stuffing` above 1, the row is seen with zeros between its pixels, as a stride's adjoint has it.
  __device__ Pack<Compute<T>, kLanes> at(unsigned place) const {
    const unsigned index = stuffing == 1 ? place : stuffing == 2 ? place / 2 : place / stuffing;
    Pack<T, kLanes> raw{};
    if (index * stuffing == place && index < width) raw = load_raw<kLanes>(row + index * pixel);
    return raw.template as<Compute<T>>();
  }

  /// Calls body(turn, pixels) with the first pixel at `first`, and then `step` further each time. A step to the next
  /// of the pixels loads just one.
  template <class Body>
  __device__ void slide(unsigned first, unsigned step, int turns, const Body& body) const {
    Pack<Compute<T>, kLanes> held[kCount];
    if (step != spacing) {
#pragma unroll 1
      for (int turn = 0; turn < turns; ++turn, first += step) {
#pragma unroll
        for (int k = 0; k < kCount; ++k) held[k] = at(first + k * spacing);
        body(turn, held);
      }
      return;
    }
#pragma unroll
    for (int k = 1; k < kCount; ++k) held[k] = at(first + (k - 1) * spacing);
#pragma unroll 4
    for (int turn = 0; turn < turns; ++turn) {
#pragma unroll
      for (int k = 1; k < kCount; ++k) held[k - 1] = held[k];
      held[kCount - 1] = at(first + (turn + kCount - 1) * spacing);
      body(turn, held);
    }
  }

  const T* row;
  unsigned width;
  uint64_t pixel;
  unsigned spacing, stuffing = 1;
};

/// So many neighbouring pixels share each load of the filter.
constexpr int kPixels = 4;

template <class T, int kLanes, bool kIsAdjoint, class Real = Compute<T>>
__global__ void convolve_kernel(NarrowGroups groups, Points points, const T* __restrict__ from,
                                const Real* __restrict__ filter, const Real* bias, T* __restrict__ to) {
  const Windows& w = groups.windows;
  const int width = kIsAdjoint ? w.x.in : w.x.out, from_height = kIsAdjoint ? w.y.out : w.y.in;
  const unsigned from_width = kIsAdjoint ? w.x.out : w.x.in, stride = w.x.stride;
  const unsigned read = groups.ins * w.inner, written = groups.outs * w.inner;
  const int64_t per_tap = groups.ins * written;
  points.at_own([&](const Point& p) {
    const int64_t channel = p.inner * kLanes;
    int64_t out = channel;
    const int64_t group = groups.outs == 1 ? channel : take_digit(out, w.inner);
    // The adjoint meets the taps from the last to the first.
    const int x = p.x * kPixels,
              first = kIsAdjoint ? x + w.x.padding - (w.x.size - 1) * w.x.dilation : x * w.x.stride - w.x.padding;
    Pack<Real, kLanes> totals[kPixels];
#pragma unroll
    for (auto& total : totals) total = bias == nullptr ? Pack<Real, kLanes>{} : load_pack<kLanes>(bias + channel);
    for (int down = 0; down < w.y.size; ++down) {
      const int y = kIsAdjoint ? w.y.output_at(p.y, down) : w.y.input_at(p.y, down);
      if (y < 0) continue;
      Pixels<T, kLanes, kPixels> pixels{from + (p.outer * from_height + y) * from_width * read + group, from_width,
                                        read, kIsAdjoint ? 1 : stride, kIsAdjoint ? stride : 1};
      const Real* weights = filter + (down * w.x.size + (kIsAdjoint ? w.x.size - 1 : 0)) * per_tap + channel;
#pragma unroll 1
      for (int in = 0; in < groups.ins; ++in, pixels.row += w.inner, weights += written) {
        pixels.slide(first, w.x.dilation, w.x.size, [&](int tap, const auto& values) {
          const auto weight = load_pack<kLanes>(weights + (kIsAdjoint ? -tap : tap) * per_tap);
#pragma unroll
          for (int k = 0; k < kPixels; ++k) {
#pragma unroll
            for (int i = 0; i < kLanes; ++i) totals[k][i] += values[k][i] * weight[i];
          }
        });
      }
    }
    T* own = to + ((p.outer * points.height + p.y) * width + x) * written + channel;
#pragma unroll
    for (int k = 0; k < kPixels; ++k) {
      if (k < width - x) store_pack(own + int64_t{k} * written, totals[k]);
    }
  });
}

void convolve_groups(const NarrowGroups& groups, bool is_adjoint, const void* from, const void* filter,
                     const void* bias, void* to) {
  const Windows& w = groups.windows;
  with_lanes(w, {from, filter, bias}, [&]<class T, int kLanes>() {
    const Points points{w.outer, is_adjoint ? w.y.in : w.y.out, ceil_div(is_adjoint ? w.x.in : w.x.out, kPixels),
                        groups.outs * w.inner / kLanes};
    launch(is_adjoint ? convolve_kernel<T, kLanes, true> : convolve_kernel<T, kLanes, false>, points.grid(), groups,
           points, static_cast<const T*>(from), static_cast<const Compute<T>*>(filter),
           static_cast<const Compute<T>*>(bias), static_cast<T*>(to));
  });
}

/// So many neighbouring taps share each load of the results.
constexpr int kTaps = 4;

/// A thread's point is a part, a row of the filter, some taps of that, and some of their weights. It adds up the part's
/// pieces of rows.
template <class T, int kLanes>
__global__ void correlate_kernel(NarrowGroups groups, Points points, const T* __restrict__ images,
                                 const T* __restrict__ results, Compute<T>* totals) {
  const Windows& w = groups.windows;
  const unsigned read = groups.ins * w.inner, written = groups.outs * w.inner;
  const int64_t per_row = ceil_div(w.x.out, kCorrelatedColumns);
  points.at_own([&](const Point& p) {
    int64_t in = p.inner * kLanes;
    const int64_t group = take_digit(in, w.inner), out = take_digit(in, groups.outs);
    const int tap = p.x * kTaps;
    Pack<Compute<T>, kLanes> sums[kTaps]{};
    for (int64_t piece = p.outer; piece < w.outer * w.y.out * per_row; piece += points.outer) {
      int64_t row = piece;
      const int x = static_cast<int>(take_digit(row, per_row)) * kCorrelatedColumns;
      int64_t image = row;
      const int y = w.y.input_at(static_cast<int>(take_digit(image, w.y.out)), p.y);
      if (y < 0) continue;
      const Pixels<T, kLanes, kTaps> pixels{images + (image * w.y.in + y) * w.x.in * read + in * w.inner + group,
                                            static_cast<unsigned>(w.x.in), read, static_cast<unsigned>(w.x.dilation)};
      const T* grads = results + (row * w.x.out + x) * written + out * w.inner + group;
      pixels.slide(x * w.x.stride - w.x.padding + tap * w.x.dilation, w.x.stride, min(kCorrelatedColumns, w.x.out - x),
                   [&](unsigned column, const auto& values) {
                     const auto grad = load_pack<kLanes>(grads + uint64_t{column} * written);
#pragma unroll
                     for (int k = 0; k < kTaps; ++k) {
#pragma unroll
                       for (int i = 0; i < kLanes; ++i) sums[k][i] += values[k][i] * grad[i];
                     }
                   });
    }
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      if (k < w.x.size - tap)
        store_pack(totals + (((p.outer * w.y.size + p.y) * w.x.size + tap + k) * points.inner + p.inner) * kLanes,
                   sums[k]);
    }
  });
}

Buffer correlate_groups(const NarrowGroups& groups, const void* images, const void* results) {
  constexpr int64_t kMostTotals = 1 << 21;  // Enough threads to fill a GPU.
  const Windows& w = groups.windows;
  const int64_t per_tap = groups.ins * groups.outs * w.inner, size = per_tap * w.y.size * w.x.size,
                parts =
                    std::min(w.outer * w.y.out * ceil_div(w.x.out, kCorrelatedColumns), ceil_div(kMostTotals, size));
  Buffer totals({parts, size}, compute_dtype(w.dtype), device());
  with_lanes(w, {images, results}, [&]<class T, int kLanes>() {
    const Points points{parts, w.y.size, ceil_div(w.x.size, kTaps), per_tap / kLanes};
    launch(correlate_kernel<T, kLanes>, points.grid(), groups, points, static_cast<const T*>(images),
           static_cast<const T*>(results), elements<Compute<T>>(totals));
  });
  return totals;
}

constexpr int kPooledPlanes = 4;

template <class Real>
__device__ bool wins(Real value, Real best) {
  return value == best || isnan(value);
}

template <class T, bool kHasVotes, class Real = Compute<T>>
__global__ void max_pool_kernel(Windows w, Planes<kPooledPlanes> planes, Points points, const T* images,
                                const Real* votes, T* results, Real* ties) {
  points.at_own([&](const Point& p) {
    const auto from = planes.of(images, p, w.y.in, w.x.in);
    const int top = p.y * w.y.stride - w.y.padding, left = p.x * w.x.stride - w.x.padding;
    Pack<Real, kPooledPlanes> best, count{};
#pragma unroll
    for (Real& each : best.values) each = -kInfinity<Real>;
#pragma unroll 1
    for (int y = max(top, 0); y < min(top + w.y.size, w.y.in); ++y) {
#pragma unroll 2
      for (int x = max(left, 0); x < min(left + w.x.size, w.x.in); ++x) {
        const auto values = from.load(y, x);
        Pack<Real, kPooledPlanes> own_votes;
        if constexpr (kHasVotes) own_votes = planes.of(votes, p, w.y.in, w.x.in).load(y, x);
#pragma unroll
        for (int k = 0; k < kPooledPlanes; ++k) {
          const Real after = values[k] > best[k] || isnan(values[k]) ? values[k] : best[k];
          count[k] = (wins(best[k], after) ? count[k] : 0) + (!wins(values[k], after) ? 0
                                                              : kHasVotes             ? own_votes[k]
                                                                                      : 1);
          best[k] = after;
        }
      }
    }
    planes.of(results, p, w.y.out, w.x.out).store(p.y, p.x, best);
    if (ties != nullptr) planes.of(ties, p, w.y.out, w.x.out).store(p.y, p.x, count);
  });
}

void find_maxima(const Windows& w, const void* images, const void* votes, void* results, void* ties) {
  const Planes<kPooledPlanes> planes(w.outer, w.inner);
  const Points points = planes.points(w.y.out, w.x.out);
  with_float_type(w.dtype, [&]<class T>() {
    launch(votes == nullptr ? max_pool_kernel<T, false> : max_pool_kernel<T, true>, points.grid(), w, planes, points,
           static_cast<const T*>(images), static_cast<const Compute<T>*>(votes), static_cast<T*>(results),
           static_cast<Compute<T>*>(ties));
  });
}

template <class T, class Real = Compute<T>>
__global__ void max_pool_backward_kernel(Windows w, Planes<kPooledPlanes> planes, Points points, const T* images,
                                         const T* results, const Real* ties, const T* results_grad, T* images_grad) {
  points.at_own([&](const Point& p) {
    const auto values = planes.of(images, p, w.y.in, w.x.in).load(p.y, p.x);
    const int left = w.x.first_window(p.x), right = w.x.end_window(p.x);
    Pack<Real, kPooledPlanes> total{};
#pragma unroll 1
    for (int y = w.y.first_window(p.y), end = w.y.end_window(p.y); y < end; ++y) {
#pragma unroll 1
      for (int x = left; x < right; ++x) {
        const auto of_window = [&](const auto* data) { return planes.of(data, p, w.y.out, w.x.out).load(y, x); };
        const auto best = of_window(results), grad = of_window(results_grad);
        Pack<Real, kPooledPlanes> count{};
        if (ties != nullptr) count = of_window(ties);
#pragma unroll
        for (int k = 0; k < kPooledPlanes; ++k) {
          if (wins(values[k], best[k])) total[k] += count[k] > 1 ? grad[k] / count[k] : grad[k];
        }
      }
    }
    planes.of(images_grad, p, w.y.in, w.x.in).store(p.y, p.x, total);
  });
}

void share_gradients(const Windows& w, const void* images, const void* results, const void* ties,
                     const void* results_grad, void* images_grad) {
  const Planes<kPooledPlanes> planes(w.outer, w.inner);
  const Points points = planes.points(w.y.in, w.x.in);
  with_float_type(w.dtype, [&]<class T>() {
    launch(max_pool_backward_kernel<T>, points.grid(), w, planes, points, static_cast<const T*>(images),
           static_cast<const T*>(results), static_cast<const Compute<T>*>(ties), static_cast<const T*>(results_grad),
           static_cast<T*>(images_grad));
  });
}

/// The taps of every element along one axis. Boxes need no table.
template <class Real>
struct TapTable {
  TapTable(const Resizing& resizing, Buffer& memory)
      : axis(resizing), box_weight(static_cast<Real>(axis.box_weight())) {
    if (axis.has_boxes()) return;
    memory = Buffer({axis.most_taps() + 1, axis.to()}, DType::i64, device());
    table = elements<Taps>(memory), weights = reinterpret_cast<Real*>(table + axis.to());
  }

  __device__ Taps taps(int at) const { return table == nullptr ? axis.box(at) : table[at]; }
  __device__ Real weight(int at, int64_t tap) const {
    return table == nullptr ? box_weight : weights[tap * axis.to() + at];
  }

  Resizing axis;
  Real box_weight;
  Taps* table = nullptr;
  Real* weights = nullptr;
};

template <class Real>
__global__ void taps_kernel(TapTable<Real> down, TapTable<Real> across) {
  const TapTable<Real> own = blockIdx.y == 0 ? down : across;
  for (int64_t at = thread_index(); own.table != nullptr && at < own.axis.to(); at += thread_count())
    own.table[at] = own.axis.taps(static_cast<int>(at), own.weights + at);
}

constexpr int kResizedPlanes = 8;

template <class T, class Real = Compute<T>>
__global__ void __launch_bounds__(kThreads, 4)
    resize_kernel(Planes<kResizedPlanes> planes, Points points, TapTable<Real> down, TapTable<Real> across,
                  const T* from, T* to) {
  points.at_own([&](const Point& p) {
    const auto images = planes.of(from, p, down.axis.from(), across.axis.from());
    const Taps rows = down.taps(p.y), columns = across.taps(p.x);
    Pack<Real, kResizedPlanes> total;
#pragma unroll
    for (Real& each : total.values) each = rows.count > 0 && columns.count > 0 ? -0.0F : 0.0F;  // -0 + x is x.
#pragma unroll 1
    for (int y = 0; y < rows.count; ++y) {
#pragma unroll 1
      for (int x = 0; x < columns.count; ++x) {
        const Real weight = down.weight(p.y, y) * across.weight(p.x, x);
        const auto values = images.load(rows.first + y, columns.first + x);
#pragma unroll
        for (int k = 0; k < kResizedPlanes; ++k) total[k] += weight * values[k];
      }
    }
    planes.of(to, p, down.axis.to(), across.axis.to()).store(p.y, p.x, total);
  });
}

void resize_images(const Resize& job, const void* from, void* to) {
  with_float_type(job.dtype, [&]<class T>() {
    Buffer memory[2];
    const TapTable<Compute<T>> down(job.y, memory[0]), across(job.x, memory[1]);
    if (down.table != nullptr || across.table != nullptr) {
      Grid grid = Grid::of_threads(std::max(job.y.to(), job.x.to()));
      grid.layers = 2;
      launch(taps_kernel<Compute<T>>, grid, down, across);
    }
    const Planes<kResizedPlanes> planes(job.outer, job.inner);
    const Points points = planes.points(job.y.to(), job.x.to());
    launch(resize_kernel<T>, points.grid(), planes, points, down, across, static_cast<const T*>(from),
           static_cast<T*>(to));
  });
}

}  // namespace

const WindowKernels WindowKernels::cuda{unfold_rows,      fold_rows,   convolve_groups,
                                        correlate_groups, find_maxima, share_gradients};
const ResizeKernels ResizeKernels::cuda{resize_images};

}  // namespace lacuna::detail
