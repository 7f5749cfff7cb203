#include "lacuna/tensor/create.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string_view>

#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"
#include "lacuna/tensor/detail/tensor_kernels.h"

namespace lacuna {

using detail::require;

namespace {

inline int64_t bytes_of(const Shape& shape, int64_t numel, DType dtype) {
  int64_t bytes = 0;
  require(!__builtin_mul_overflow(numel, element_size(dtype), &bytes), "shape ", shape, " takes more than 2^63 bytes");
  return bytes;
}

}  // namespace

Tensor detail::deferred_tensor(const Shape& shape, TensorOptions options, std::unique_ptr<Deferred> result) {
  const int64_t numel = shape.numel();
  return TensorAccess::wrap(
      {.storage = make_recycled<Storage>(bytes_of(shape, numel, options.dtype), std::move(result)),
       .shape = shape,
       .strides = contiguous_strides(shape),
       .numel = numel,
       .options = options,
       .slot = nullptr});
}

Tensor detail::allocate(const Shape& shape, int64_t numel, TensorOptions options) {
  const int64_t bytes = bytes_of(shape, numel, options.dtype);
  static const TensorImpl& blank = *new TensorImpl;  // Copying it is faster than clearing.
  auto impl = make_recycled<TensorImpl>(blank);
  impl->storage = make_recycled<Storage>(options.device, bytes);
  if (!shape.empty()) {
    impl->shape = shape;
    impl->strides = contiguous_strides(shape);
  }
  impl->numel = numel;
  impl->options = options;
  return TensorAccess::wrap(std::move(impl));
}

Tensor empty(const Shape& shape, TensorOptions options) {
  const OpScope scope("empty");
  return detail::allocate(shape, shape.numel(), options);
}

Tensor full(const Shape& shape, double value, TensorOptions options) {
  const OpScope scope("full");
  detail::require_representable(value, options.dtype);
  Tensor out = empty(shape, options);
  detail::fill(out, value);
  return out;
}

Tensor zeros(const Shape& shape, TensorOptions options) {
  const OpScope scope("zeros");
  return full(shape, 0, options);
}

Tensor ones(const Shape& shape, TensorOptions options) {
  const OpScope scope("ones");
  return full(shape, 1, options);
}

Tensor eye(int64_t n, TensorOptions options) {
  const OpScope scope("eye");
  Tensor out = zeros({n, n}, options);
  detail::fill(detail::view(out, {n}, {n + 1}), 1);
  return out;
}

Tensor empty_like(const Tensor& x) { return empty(x.shape(), x.options()); }
Tensor full_like(const Tensor& x, double value) { return full(x.shape(), value, x.options()); }
Tensor zeros_like(const Tensor& x) { return zeros(x.shape(), x.options()); }
Tensor ones_like(const Tensor& x) { return ones(x.shape(), x.options()); }

Tensor arange(int64_t end, TensorOptions options) { return arange(0, end, 1, options); }

Tensor arange(int64_t begin, int64_t end, int64_t step, TensorOptions options) {
  const OpScope scope("arange");
  require(step != 0, "step must not be 0");
  int64_t span = 0;
  require(!__builtin_sub_overflow(end, begin, &span) && span != INT64_MIN, "the range from ", begin, " to ", end,
          " is too long");
  const int64_t count = (span > 0) == (step > 0) ? span / step + (span % step != 0 ? 1 : 0) : 0;
  if (count > 0) detail::require_whole_numbers(begin, begin + (count - 1) * step, step, options.dtype);
  mark_numbers({static_cast<double>(begin), static_cast<double>(step)});
  const Tensor out = empty({count}, {DType::i64, options.device});
  if (count > 0) detail::kernels<detail::TensorKernels>(options.device).count(out, begin, step);
  return detail::packed(out, options);
}

Tensor detail::real_range(double begin, double end, double step, TensorOptions options) {
  const OpScope scope("arange");
  require(step != 0, "step must not be 0");
  const double steps = std::ceil((end - begin) / step);
  require(std::isfinite(step) && std::abs(steps) < 0x1p63, "the range from ", begin, " to ", end, " in steps of ", step,
          " is too long");
  // From 2^53 on, a whole number may have been rounded on its way here.
  const auto is_whole = [](double x) { return x == std::trunc(x) && std::abs(x) < 0x1p53; };
  if (const double stop = step > 0 ? std::ceil(end) : std::floor(end);
      is_whole(begin) && is_whole(stop) && is_whole(step))
    return arange(convert<int64_t>(begin), convert<int64_t>(stop), convert<int64_t>(step), options);
  require(is_floating_point(options.dtype), "a range from ", begin, " in steps of ", step,
          " needs a floating-point dtype, or arguments that are all integers, but the dtype is ", options.dtype);

  const auto at = [&](int64_t i) { return begin + static_cast<double>(i) * step; };
  auto count = static_cast<int64_t>(std::max(steps, 0.0));
  // Rounding can make one step too many, as from 1 to 1.3 by 0.1.
  if (count > 0 && (step > 0 ? at(count - 1) >= end : at(count - 1) <= end)) --count;
  if (count > 0) require_representable(std::max(std::abs(begin), std::abs(at(count - 1))), options.dtype);
  const Tensor values = empty({count}, DType::f64);
  auto* const data = elements<double>(values);
  for (int64_t i = 0; i < count; ++i) data[i] = at(i);
  return packed(from_host(data, count, {count}, {DType::f64, options.device}), options);
}

Tensor linspace(double first, double last, int64_t count, TensorOptions options) {
  const OpScope scope("linspace");
  require(is_floating_point(options.dtype), "the dtype must be floating-point, not ", options.dtype);
  require(std::isfinite(first) && std::isfinite(last), "the ends must be finite, not ", first, " and ", last);
  detail::require_representable(std::max(std::abs(first), std::abs(last)), options.dtype);
  const Tensor values = empty({count}, DType::f64);
  auto* const data = detail::elements<double>(values);
  const auto steps = static_cast<double>(std::max<int64_t>(count - 1, 1));
  for (int64_t i = 0; i < count; ++i) data[i] = std::lerp(first, last, static_cast<double>(i) / steps);
  return detail::packed(detail::from_host(data, count, {count}, {DType::f64, options.device}), options);
}

Tensor detail::from_host(const void* values, std::size_t count, const Shape& shape, TensorOptions options) {
  const OpScope scope("tensor");
  require(static_cast<std::size_t>(shape.numel()) == count, "shape ", shape, " needs ", shape.numel(),
          " values, but there are ", count);
  const std::size_t bytes = count * element_size(options.dtype);
  if (is_capturing() && options.device.is_cuda()) {
    current_capture()->mark(std::hash<std::string_view>()({static_cast<const char*>(values), bytes}));
    // The values go to the GPU now, and each replay copies them from there.
    const Tensor constant = [&] {
      const NoCapture outside;
      return from_host(values, count, shape, options);
    }();
    return cloned(constant);
  }
  Tensor out = empty(shape, options);
  if (bytes == 0) return out;
  if (options.device.is_cuda()) {
    gpu::upload(options.device.index(), out.data_ptr(), values, bytes);
  } else {
    std::memcpy(out.data_ptr(), values, bytes);
  }
  return out;
}

}  // namespace lacuna
