#include <cmath>

#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/ops/detail/row_statistics.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/norm.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// Highway's headers come after the one above.
#include "lacuna/ops/cpu/combine.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

/// As `measure` takes it.
template <class T, class Stored>
struct Row {
  /// x * unit - mean, and 0 past the end.
  template <bool kWhole>
  HWY_INLINE Vec<T> deviations(Span<T, kWhole> span, T unit, T mean) const {
    const Vec<T> all = hn::MulSub(load_as(span, x), splat(unit), splat(mean));
    return kWhole ? all : hn::IfThenElseZero(hn::FirstN(Tag<T>(), span.count), all);
  }

  template <class Place>
  HWY_INLINE Vec<T> normalised(Place span, const RowStatistics<T>& of) const {
    return (deviations(span, of.unit, of.mean) - splat(of.residual)) * splat(of.scale);
  }

  T average(T sum) const { return sum / static_cast<T>(width); }

  std::array<T, 2> moments(T unit, T mean) const {
    const auto sums = row_sums<T>(width, [&](auto span, Vec<T>& plain, Vec<T>& squares) HWY_ATTR {
      const Vec<T> d = deviations(span, unit, mean);
      plain += d;
      squares = hn::MulAdd(d, d, squares);
    });
    return {average(sums[0]), average(sums[1])};
  }

  T largest() const {
    Vec<T> top = splat<T>(0);
    for_spans<T>(width, [&](auto span) HWY_ATTR { top = larger(top, hn::Abs(load_as(span, x))); });
    return hn::ReduceMax(Tag<T>(), top);
  }

  static bool any(bool flag) { return flag; }

  const Stored* x;
  int64_t width;
};

template <class T, class Stored>
struct Norm {
  explicit Norm(const NormRows& rows)
      : inputs(static_cast<const Stored*>(elements<void>(rows.x))),
        weights(elements<T>(rows.weight)),
        statistics(elements<RowStatistics<T>>(rows.statistics)),
        width(rows.x.size(-1)),
        centred(rows.centred) {}

  void measure_row(int64_t at, T root_eps) const {
    statistics[at] = measure(Row<T, Stored>{inputs + at * width, width}, centred, root_eps);
  }

  void forward(int64_t at, Stored* out, const T* bias) const {
    const Row<T, Stored> row{inputs + at * width, width};
    const RowStatistics<T> found = statistics[at];
    const T* weight = weights;
    for_spans<T>(width, [&](auto span) HWY_ATTR {
      const Vec<T> y = row.normalised(span, found) * span.load(weight);
      store_as(span, out, bias == nullptr ? y : y + span.load(bias));
    });
  }

  /// With n the normalised row and h = grad * weight: x_grad = unit * scale * (h - mean(h) - n * mean(h * n)).
  void backward(int64_t at, Stored* x_grad, const Stored* grad, const Stored* addend, T* weight_grad,
                T* bias_grad) const {
    const Row<T, Stored> row{inputs + at * width, width};
    const RowStatistics<T> found = statistics[at];
    const T* weight = weights;
    const auto sums = row_sums<T>(width, [&](auto span, Vec<T>& plain, Vec<T>& along) HWY_ATTR {
      const Vec<T> g = load_as(span, grad), n = row.normalised(span, found), h = g * span.load(weight);
      plain += h;
      along = hn::MulAdd(h, n, along);
      span.store(weight_grad, hn::MulAdd(g, n, span.load(weight_grad)));
      span.store(bias_grad, g + span.load(bias_grad));
    });
    const Vec<T> plain = splat<T>(centred ? row.average(sums[0]) : 0), along = splat(row.average(sums[1]));
    const Vec<T> scale = splat(found.unit * found.scale);
    for_spans<T>(width, [&](auto span) HWY_ATTR {
      const Vec<T> own =
          scale * (load_as(span, grad) * span.load(weight) - plain - row.normalised(span, found) * along);
      store_as(span, x_grad, addend == nullptr ? own : own + load_as(span, addend));
    });
  }

  const Stored* inputs;
  const T* weights;
  RowStatistics<T>* statistics;
  int64_t width;
  bool centred;
};

void norm_forward(const NormRows& rows, const RawArray& out, const RawArray& bias, double eps) {
  with_float_types(out.dtype(), [&]<class T, class Stored>() {
    const Norm<T, Stored> norm(rows);
    auto* outputs = static_cast<Stored*>(elements<void>(out));
    const T* shift = elements<T>(bias);
    const auto root_eps = static_cast<T>(std::sqrt(eps));
    cpu::parallel_for(rows.statistics.size(0), norm.width, [&](int64_t begin, int64_t end) {
      // A row is written only after the next is measured, by when its square root and divisions are done.
      for (int64_t row = begin; row <= end; ++row) {
        if (row < end) norm.measure_row(row, root_eps);
        if (row > begin) norm.forward(row - 1, outputs + (row - 1) * norm.width, shift);
      }
    });
  });
}

Buffer norm_backward(const NormRows& rows, const RawArray& x_grad, const RawArray& grad, const RawArray& addend) {
  const int64_t count = rows.statistics.size(0), width = rows.x.size(-1);
  // The parts must not depend on the threads, but should be enough for many.
  const int64_t rows_per_part = std::clamp<int64_t>(count / 32, 16, 128);
  Buffer parts =
      Buffer::zeros({2, ceil_div(count, rows_per_part), width}, compute_dtype(x_grad.dtype()), Device::cpu());
  with_float_types(grad.dtype(), [&]<class T, class Stored>() {
    const Norm<T, Stored> norm(rows);
    T* sums = elements<T>(parts);
    auto *outputs = static_cast<Stored*>(elements<void>(x_grad)), *grads = static_cast<Stored*>(elements<void>(grad)),
         *addends = static_cast<Stored*>(elements<void>(addend));
    cpu::parallel_for(parts.size(1), rows_per_part * width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin * rows_per_part; row < std::min(count, end * rows_per_part); ++row) {
        T* part = sums + row / rows_per_part * width;
        norm.backward(row, outputs + row * width, grads + row * width,
                      addends == nullptr ? nullptr : addends + row * width, part, part + parts.numel() / 2);
      }
    });
  });
  return parts;
}

template <class T>
void distances_in_row(const Distances& job, int64_t row) {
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

void distances_from_products(const Distances& job) {
  cpu::parallel_for(job.batch * job.m, job.n, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t row = begin; row < end; ++row)
      (job.dtype == DType::f64 ? distances_in_row<double> : distances_in_row<float>)(job, row);
  });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const NormKernels NormKernels::cpu{LACUNA_BEST_TARGET(norm_forward), LACUNA_BEST_TARGET(norm_backward),
                                             LACUNA_BEST_TARGET(distances_from_products)};

}  // namespace lacuna::detail
#endif
