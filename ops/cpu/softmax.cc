#include <algorithm>
#include <cmath>

#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/softmax.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// Highway's headers come after the one above.
#include "lacuna/ops/cpu/row_sums.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

template <class T>
struct RowSoftmax {
  /// Leaves exp(x - shift) in `exponentials`, unless that is null.
  RowSoftmax(const T* x, int64_t width, T* exponentials) {
    Vec<T> top = splat(-kInfinity<T>);
    for_spans<T>(width, [&](auto span) HWY_ATTR { top = larger(top, span.load(x, -kInfinity<T>)); });
    shift = hn::ReduceMax(Tag<T>(), top);
    if (shift == -kInfinity<T>) shift = 0;
    total = row_sum<T>(width, [&](auto span, Vec<T>& sum) HWY_ATTR {
      const Vec<T> value = exp_nonpositive(span.load(x, -kInfinity<T>) - splat(shift));
      if (exponentials != nullptr) span.store(exponentials, value);
      sum += value;
    });
    if (total == 0) total = 1;
  }

  T shift;
  T total;
};

template <class T>
void write_scaled_softmax(T* out, const T* x, int64_t width, T weight, T less = 0) {
  const Vec<T> factor = splat(weight / RowSoftmax<T>(x, width, out).total);
  for_spans<T>(width, [&](auto span) HWY_ATTR { span.store(out, hn::MulSub(span.load(out), factor, splat(less))); });
}

template <class T>
void write_log_softmax(T* out, const T* x, int64_t width) {
  const RowSoftmax<T> row(x, width, nullptr);
  const Vec<T> shift = splat(row.shift), log_total = splat(std::log(row.total));
  for_spans<T>(width, [&](auto span) HWY_ATTR { span.store(out, span.load(x) - shift - log_total); });
}

template <class T>
T target_loss(const T* x, int64_t width, int64_t target) {
  const RowSoftmax<T> row(x, width, nullptr);
  return std::log(row.total) - (x[target] - row.shift);
}

template <class T>
void softmax_rows(const SoftmaxRows& rows) {
  const int64_t width = rows.x.size(-1);
  const T *inputs = elements<T>(rows.x), *weights = elements<T>(rows.row_weights);
  const int64_t weight_stride = weights != nullptr && rows.row_weights.numel() > 1 ? 1 : 0;
  const auto* targets = elements<int64_t>(rows.targets);
  const auto spread = static_cast<T>(rows.smoothing / static_cast<double>(width));
  T* outputs = elements<T>(rows.out);
  cpu::parallel_for(rows.x.numel() / width, 4 * width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const T* x = inputs + row * width;
      if (rows.result == SoftmaxResult::target_loss) {
        outputs[row] = targets[row] == rows.ignored ? 0 : target_loss(x, width, targets[row]);
        continue;
      }
      T* out = outputs + row * width;
      if (rows.result == SoftmaxResult::probabilities) {
        write_scaled_softmax<T>(out, x, width, 1);
      } else if (rows.result == SoftmaxResult::logarithms) {
        write_log_softmax(out, x, width);
      } else if (targets[row] == rows.ignored) {
        std::fill_n(out, width, 0);
      } else {
        const T weight = weights[row * weight_stride];
        write_scaled_softmax<T>(out, x, width, weight, spread == 0 ? 0 : weight * spread);
        out[targets[row]] -= weight * static_cast<T>(1 - rows.smoothing);
      }
    }
  });
}

template <class T>
void softmax_row_gradient(T* out, const T* y, const T* grad, int64_t width) {
  const Vec<T> dot = splat(row_sum<T>(
      width, [&](auto span, Vec<T>& sum) HWY_ATTR { sum = hn::MulAdd(span.load(y), span.load(grad), sum); }));
  for_spans<T>(width, [&](auto span) HWY_ATTR { span.store(out, span.load(y) * (span.load(grad) - dot)); });
}

void softmax_forward(const SoftmaxRows& rows) {
  with_real_type(rows.x.dtype(), [&]<class T>() { softmax_rows<T>(rows); });
}

void softmax_backward(const RawArray& out, const RawArray& y, const RawArray& grad) {
  const int64_t width = y.size(-1);
  with_real_type(y.dtype(), [&]<class T>() {
    cpu::parallel_for(y.numel() / width, width, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * width; at < end * width; at += width) {
        softmax_row_gradient(elements<T>(out) + at, elements<T>(y) + at, elements<T>(grad) + at, width);
      }
    });
  });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

HWY_EXPORT(softmax_forward);
HWY_EXPORT(softmax_backward);
constinit const SoftmaxKernels SoftmaxKernels::cpu{LACUNA_BEST_TARGET(softmax_forward),
                                                   LACUNA_BEST_TARGET(softmax_backward)};

}  // namespace lacuna::detail
#endif
