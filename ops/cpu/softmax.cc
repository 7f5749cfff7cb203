#include <algorithm>
#include <cmath>

#include "lacuna/ops/detail/row_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/softmax.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// Highway's headers come after the one above.
#include "lacuna/ops/cpu/combine.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

/// The row's largest element, or 0 in place of minus infinity.
template <class T>
T shift_of(const T* x, int64_t width) {
  Vec<T> top = splat(-kInfinity<T>);
  for_spans<T>(width, [&](auto span) HWY_ATTR { top = larger(top, span.load(x, -kInfinity<T>)); });
  const T largest = hn::ReduceMax(Tag<T>(), top);
  return largest == -kInfinity<T> ? 0 : largest;
}

/// The sum of exp(x - shift), or 1 in place of 0. It leaves the terms in `exponentials`, unless that is null.
template <class T>
T total_of(const T* x, int64_t width, T shift, T* exponentials = nullptr) {
  const T total = row_sum<T>(width, [&](auto span, Vec<T>& sum) HWY_ATTR {
    const Vec<T> value = exp_nonpositive(span.load(x, -kInfinity<T>) - splat(shift));
    if (exponentials != nullptr) span.store(exponentials, value);
    sum += value;
  });
  return total == 0 ? 1 : total;
}

template <class T>
void softmax_row(SoftmaxResult result, T* out, const T* x, int64_t width) {
  const T shift = shift_of(x, width);
  if (result == SoftmaxResult::probabilities) {
    const Vec<T> factor = splat(1 / total_of(x, width, shift, out));
    for_spans<T>(width, [&](auto span) HWY_ATTR { span.store(out, span.load(out) * factor); });
  } else {
    const Vec<T> log_total = splat(std::log(total_of(x, width, shift)));
    for_spans<T>(width, [&](auto span) HWY_ATTR { span.store(out, span.load(x) - splat(shift) - log_total); });
  }
}

/// Returns the loss. `gradient` may be x, or null.
template <class T>
T cross_entropy_row(const CrossEntropyRows& rows, T* x, int64_t target, T* gradient, T weight) {
  const int64_t width = rows.classes;
  const auto cap = static_cast<T>(rows.softcap), smoothing = static_cast<T>(rows.smoothing);
  const T per_class = 1 / static_cast<T>(width);
  for_spans<T>(cap > 0 ? width : 0, [&](auto span) HWY_ATTR {
    const Vec<T> logits = span.load(x);
    span.store(x, hn::IfThenElse(hn::IsNaN(logits), logits, splat(cap) * hn::Tanh(Tag<T>(), logits / splat(cap))));
  });
  const T shift = shift_of(x, width), at_target = x[target];
  const T mean_gap = row_sum<T>(smoothing > 0 ? width : 0, [&](auto span, Vec<T>& sum) HWY_ATTR {
    sum = hn::MulAdd(splat(shift) - span.load(x, shift), splat(per_class), sum);
  });
  // The cap's slope needs the scores, which the exponentials might overwrite.
  const T total = total_of(x, width, shift, cap > 0 ? nullptr : gradient);
  if (gradient != nullptr) {
    const Vec<T> factor = splat(weight / total), spread = splat(smoothing > 0 ? weight * smoothing * per_class : 0);
    for_spans<T>(width, [&](auto span) HWY_ATTR {
      if (cap == 0) return span.store(gradient, hn::MulSub(span.load(gradient), factor, spread));
      const Vec<T> scores = span.load(x, shift), share = scores / splat(cap);
      span.store(gradient, hn::MulSub(exp_nonpositive(scores - splat(shift)), factor, spread) *
                               hn::NegMulAdd(share, share, splat<T>(1)));
    });
    gradient[target] -= weight * (1 - smoothing) * (cap > 0 ? 1 - at_target / cap * (at_target / cap) : 1);
  }
  return std::log(total) + (smoothing < 1 ? (1 - smoothing) * (shift - at_target) : 0) + smoothing * mean_gap;
}

void cross_entropy_rows(const CrossEntropyRows& rows) {
  const int64_t width = rows.classes, weight_stride = rows.row_weights.numel() > 1 ? 1 : 0;
  const auto* targets = elements<int64_t>(rows.targets);
  with_real_type(rows.logits.dtype(), [&]<class T>() {
    cpu::parallel_for(rows.targets.numel(), 4 * width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        T* gradient = rows.gradient.defined() ? elements<T>(rows.gradient) + row * width : nullptr;
        T weight = static_cast<T>(rows.scale), loss = 0;
        if (rows.row_weights.defined()) weight *= elements<T>(rows.row_weights)[row * weight_stride];
        if (targets[row] != rows.ignored)
          loss = cross_entropy_row(rows, elements<T>(rows.logits) + row * width, targets[row], gradient, weight);
        else if (gradient != nullptr)
          std::fill_n(gradient, width, 0);
        if (rows.losses.defined()) elements<T>(rows.losses)[row] = loss;
      }
    });
  });
}

template <class T>
void softmax_row_gradient(SoftmaxResult result, T* out, const T* y, const T* grad, int64_t width) {
  if (result == SoftmaxResult::logarithms) {
    const Vec<T> total = splat(row_sum<T>(width, [&](auto span, Vec<T>& sum) HWY_ATTR { sum += span.load(grad); }));
    return for_spans<T>(
        width, [&](auto span) HWY_ATTR { span.store(out, span.load(grad) - exp_nonpositive(span.load(y)) * total); });
  }
  const Vec<T> dot = splat(row_sum<T>(
      width, [&](auto span, Vec<T>& sum) HWY_ATTR { sum = hn::MulAdd(span.load(y), span.load(grad), sum); }));
  for_spans<T>(width, [&](auto span) HWY_ATTR { span.store(out, span.load(y) * (span.load(grad) - dot)); });
}

void softmax_rows(SoftmaxResult result, const RawArray& out, const RawArray& x, const RawArray& grad) {
  const int64_t width = x.size(-1);
  with_real_type(x.dtype(), [&]<class T>() {
    cpu::parallel_for(x.numel() / width, grad.defined() ? width : 4 * width, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * width; at < end * width; at += width) {
        if (grad.defined())
          softmax_row_gradient(result, elements<T>(out) + at, elements<T>(x) + at, elements<T>(grad) + at, width);
        else
          softmax_row(result, elements<T>(out) + at, elements<T>(x) + at, width);
      }
    });
  });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const SoftmaxKernels SoftmaxKernels::cpu{LACUNA_BEST_TARGET(softmax_rows)};
constinit const LossKernels LossKernels::cpu{LACUNA_BEST_TARGET(cross_entropy_rows)};

}  // namespace lacuna::detail
#endif
