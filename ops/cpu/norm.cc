#include <cmath>

#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/norm.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
#include "lacuna/tensor/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

template <class T>
struct Norm {
  explicit Norm(const NormRows& rows)
      : inputs(elements<T>(rows.x)),
        weight(elements<T>(rows.weight)),
        statistics(elements<T>(rows.statistics)),
        width(rows.x.size(-1)),
        centred(rows.centred) {}

  T mean_of(Vec<T> sums) const { return sum_lanes(sums) / static_cast<T>(width); }

  void forward(int64_t row, T* out, const T* bias, T eps) const {
    const T* x = inputs + row * width;
    Vec<T> sums = splat<T>(0), squares = sums;
    if (centred) for_spans<T>(width, [&](auto span) HWY_ATTR { sums += span.load(x); });
    const T mean = statistics[2 * row] = mean_of(sums);
    for_spans<T>(width, [&](auto span) HWY_ATTR {
      const Vec<T> deviation = span.load(x, mean) - splat(mean);
      squares = hn::MulAdd(deviation, deviation, squares);
    });
    const T scale = statistics[2 * row + 1] = 1 / std::sqrt(mean_of(squares) + eps);
    for_spans<T>(width, [&](auto span) HWY_ATTR {
      const Vec<T> y = (span.load(x) - splat(mean)) * splat(scale) * span.load(weight);
      span.store(out, bias == nullptr ? y : y + span.load(bias));
    });
  }

  /// With n the normalised row and h = grad * weight: x_grad = scale * (h - mean(h) - n * mean(h * n)).
  void backward(int64_t row, T* x_grad, const T* grad, T* weight_grad, T* bias_grad) const {
    const T* x = inputs + row * width;
    const T mean = statistics[2 * row];
    const Vec<T> scale = splat(statistics[2 * row + 1]);
    Vec<T> plain = splat<T>(0), along = plain;
    for_spans<T>(width, [&](auto span) HWY_ATTR {
      const Vec<T> g = span.load(grad), n = (span.load(x, mean) - splat(mean)) * scale, h = g * span.load(weight);
      plain += h;
      along = hn::MulAdd(h, n, along);
      span.store(weight_grad, hn::MulAdd(g, n, span.load(weight_grad)));
      span.store(bias_grad, g + span.load(bias_grad));
    });
    plain = splat<T>(centred ? mean_of(plain) : 0);
    along = splat(mean_of(along));
    for_spans<T>(width, [&](auto span) HWY_ATTR {
      const Vec<T> n = (span.load(x) - splat(mean)) * scale;
      span.store(x_grad, scale * (span.load(grad) * span.load(weight) - plain - n * along));
    });
  }

  const T* inputs;
  const T* weight;
  T* statistics;
  int64_t width;
  bool centred;
};

void norm_forward(const NormRows& rows, const RawArray& out, const RawArray& bias, double eps) {
  with_real_type(out.dtype(), [&]<class T>() {
    const Norm<T> norm(rows);
    T* outputs = elements<T>(out);
    const T* shift = elements<T>(bias);
    cpu::parallel_for(rows.statistics.size(0), norm.width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        norm.forward(row, outputs + row * norm.width, shift, static_cast<T>(eps));
    });
  });
}

Buffer norm_backward(const NormRows& rows, const RawArray& x_grad, const RawArray& grad) {
  constexpr int64_t kRowsPerPart = 128;
  const int64_t count = rows.statistics.size(0), width = rows.x.size(-1);
  Buffer parts = Buffer::zeros({ceil_div(count, kRowsPerPart), 2 * width}, x_grad.dtype(), Device::cpu());
  with_real_type(grad.dtype(), [&]<class T>() {
    const Norm<T> norm(rows);
    T *outputs = elements<T>(x_grad), *sums = elements<T>(parts);
    const T* grads = elements<T>(grad);
    cpu::parallel_for(parts.size(0), kRowsPerPart * width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin * kRowsPerPart; row < std::min(count, end * kRowsPerPart); ++row) {
        T* part = sums + row / kRowsPerPart * 2 * width;
        norm.backward(row, outputs + row * width, grads + row * width, part, part + width);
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

HWY_EXPORT(norm_forward);
HWY_EXPORT(norm_backward);
constinit const NormKernels NormKernels::cpu{LACUNA_BEST_TARGET(norm_forward), LACUNA_BEST_TARGET(norm_backward)};

}  // namespace lacuna::detail
#endif
