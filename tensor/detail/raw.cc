#include "lacuna/tensor/detail/raw.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/raw_array.h"
#include "lacuna/tensor/detail/tensor_impl.h"
#include "lacuna/tensor/detail/tensor_kernels.h"

namespace lacuna::detail {
namespace {

/// The strides that show x's elements, in row-major order, in another shape.
std::optional<Shape> strides_for(const TensorImpl& x, const Shape& shape) {
  Shape strides = contiguous_strides(shape);
  if (x.numel <= 1) return strides;
  // New dimensions are cut, from the last, out of stretches of old ones that follow one another in memory.
  int old_dim = static_cast<int>(x.shape.size());
  int64_t left = 1;
  int64_t stride = 1;
  for (int dim = static_cast<int>(shape.size()) - 1; dim >= 0; --dim) {
    while (left % shape[dim] != 0) {
      if (x.shape[--old_dim] == 1) continue;
      if (left == 1) stride = x.strides[old_dim];
      if (x.strides[old_dim] != stride * left) return std::nullopt;
      left *= x.shape[old_dim];
    }
    strides[dim] = stride;
    stride *= shape[dim];
    left /= shape[dim];
  }
  return strides;
}

void copy_across_devices(const Tensor& to, const Tensor& from) {
  require_no_capture("reading a value, or moving one between devices,");
  if (to.device().is_cuda() && from.device().is_cuda()) return copy(to, cloned(from, {from.dtype(), Device::cpu()}));
  const Tensor source = packed(from);
  const bool direct = to.is_contiguous() && to.dtype() == from.dtype() && to.numel() == from.numel();
  const Tensor landing = direct ? to : empty(from.shape(), {from.dtype(), to.device()});
  const int64_t bytes = source.numel() * element_size(source.dtype());
  if (to.device().is_cuda()) {
    gpu::upload(to.device().index(), landing.data_ptr(), source.data_ptr(), bytes);
  } else {
    gpu::download(from.device().index(), landing.data_ptr(), source.data_ptr(), bytes);
  }
  if (!direct) copy(to, landing);
}

}  // namespace

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  int64_t stride = 1;
  for (int dim = static_cast<int>(shape.size()) - 1; dim >= 0; --dim) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  }
  return strides;
}

int64_t product(const Shape& shape, int first, int last) {
  return Shape(shape.begin() + first, shape.begin() + last).numel();
}

Shape leading(const Shape& shape, int count) {
  return Shape(shape.begin(), shape.end() - std::min<std::size_t>(count, shape.size()));
}

Shape concatenated(Shape front, const Shape& back) {
  for (const int64_t size : back) front.push_back(size);
  return front;
}

Shape coordinates(int64_t position, Shape shape) {
  for (int dim = static_cast<int>(shape.size()) - 1; dim >= 0; --dim) {
    const int64_t size = shape[dim];
    shape[dim] = position % size;
    position /= size;
  }
  return shape;
}

Tensor view(const Tensor& x, const Shape& shape, const Shape& strides, int64_t shift) {
  const TensorImpl& base = impl(x);
  return TensorAccess::wrap({.storage = base.storage,
                             .offset = base.offset + shift,
                             .shape = shape,
                             .strides = strides,
                             .numel = shape.numel(),
                             .options = base.options,
                             .slot = nullptr,
                             .is_view = true,
                             .is_detached = base.is_detached,
                             .rewrites_seen = base.rewrites_seen});
}

Tensor alias(const Tensor& x) { return view(x, impl(x).shape, impl(x).strides); }

Tensor broadcast(const Tensor& x, const Shape& shape) {
  const TensorImpl& base = impl(x);
  Shape strides = shape;
  for (int dim = -static_cast<int>(shape.size()); dim < 0; ++dim) {
    strides[dim] = dim >= -x.dim() && base.shape[dim] == shape[dim] ? base.strides[dim] : 0;
  }
  return view(x, shape, strides);
}

Tensor narrowed(const Tensor& x, int dim, int64_t begin, int64_t length) {
  Shape shape = x.shape();
  shape[dim] = length;
  return view(x, shape, x.strides(), begin * x.strides()[dim]);
}

Tensor transposed(const Tensor& x, int a, int b) {
  Shape shape = x.shape();
  Shape strides = x.strides();
  std::swap(shape[a], shape[b]);
  std::swap(strides[a], strides[b]);
  return view(x, shape, strides);
}

Tensor reshaped(const Tensor& x, const Shape& shape) {
  if (const std::optional<Shape> strides = strides_for(impl(x), shape)) return view(x, shape, *strides);
  Tensor out = empty(shape, x.options());
  copy(view(out, x.shape(), contiguous_strides(x.shape())), x);
  return out;
}

Tensor owning(Tensor x) {
  impl(x).is_view = false;
  return x;
}

void copy(const Tensor& to, const Tensor& from) {
  if (to.numel() == 0) return;
  if (to.device() != from.device()) return copy_across_devices(to, from);
  kernels<TensorKernels>(to.device()).copy(MapLayout(to, {from}), from.dtype());
}

void fill(const Tensor& to, double value) {
  if (to.numel() > 0) kernels<TensorKernels>(to.device()).copy(MapLayout(to, {value}), to.dtype());
}

void add_into(const Tensor& to, const Tensor& a, const Tensor& b) {
  if (to.numel() > 0) kernels<TensorKernels>(to.device()).add(MapLayout(to, {a, b}), to.dtype());
}

Tensor cloned(const Tensor& x, TensorOptions options) {
  Tensor out = empty(x.shape(), options);
  copy(out, x);
  return out;
}

Tensor packed(const Tensor& x, TensorOptions options) {
  if (!x.defined()) return x;
  return x.is_contiguous() && x.dtype() == options.dtype && x.device() == options.device ? x : cloned(x, options);
}

Tensor packed(const Tensor& x, DType dtype) { return x.defined() ? packed(x, {dtype, x.device()}) : x; }
Tensor packed(const Tensor& x) { return x.defined() ? packed(x, x.options()) : x; }

RawArray::RawArray(const Tensor& x) {
  if (!x.defined()) return;
  data_ = x.data_ptr();
  dtype_ = x.dtype();
  numel_ = x.numel();
  shape_ = x.shape();
}

Buffer::Buffer(const Tensor& x) : RawArray(x), owner_(std::make_shared<const Tensor>(x)) {}
Buffer::Buffer(const Shape& shape, DType dtype, Device device) : Buffer(empty(shape, {dtype, device})) {}

Buffer Buffer::zeros(const Shape& shape, DType dtype, Device device) {
  return Buffer(lacuna::zeros(shape, {dtype, device}));
}

Buffer Buffer::from_host(const void* data, std::size_t bytes, Device device) {
  // Kernels only read it, so a graph can keep it as it is. It may hold addresses, which differ from capture to capture.
  return Buffer([&] {
    const NoCapture outside;
    return detail::from_host(data, bytes, {bytes}, {DType::u8, device});
  }());
}

bool is_exclusive(const Tensor& x) {
  const TensorImpl& self = impl(x);
  return TensorAccess::is_only_handle(x) && self.storage.use_count() == 1 && self.slot == nullptr &&
         x.is_contiguous() && self.numel * element_size(x.dtype()) == self.storage->bytes;
}

void note_write(const Tensor& x) {
  if (Tracer* tracer = current_tracer()) tracer->before_access(x);
  const std::shared_ptr<Storage>& storage = impl(x).storage;
  storage->count_write();
  if (Capture* capture = current_capture()) capture->writes(x);
}

int mantissa_digits(DType dtype) {
  return dtype == DType::bf16 ? 8 : dtype == DType::f16 ? 11 : dtype == DType::f32 ? 24 : 53;
}

void require_representable(double value, DType dtype) {
  if (dtype == DType::f64) return;
  if (is_floating_point(dtype)) {
    // Halfway from the largest number to the next power of two. The 16-bit types are rounded by way of float32.
    const float overflow = dtype == DType::f16 ? 65520 : dtype == DType::bf16 ? 0x1.ffp127F : kInfinity<float>;
    require(!std::isfinite(value) || std::abs(static_cast<float>(value)) < overflow, "the number ", value,
            " is too large for ", dtype, "; pass a smaller one, or an infinity");
    return;
  }
  const double bound = dtype == DType::i64 ? 0x1p63 : dtype == DType::i32 ? 0x1p31 : dtype == DType::u8 ? 256 : 2;
  const double lowest = element_size(dtype) == 1 ? 0 : -bound;
  require(value == std::trunc(value) && value >= lowest && value < bound, "the number ", value, " is not a value of ",
          dtype, "; convert the tensor with to()");
  require(std::abs(value) < 0x1p53 || value == lowest, "the number ", value,
          " may have been rounded, since it is passed as a double and is not below 2^53; pass it as an i64 tensor");
}

void require_whole_numbers(int64_t first, int64_t last, int64_t step, DType dtype) {
  if (dtype == DType::i64) return;
  require_representable(static_cast<double>(first), dtype);
  require_representable(static_cast<double>(last), dtype);
  if (!is_floating_point(dtype)) return;
  const auto size = [](int64_t x) { return x < 0 ? -static_cast<uint64_t>(x) : static_cast<uint64_t>(x); };
  // The zero bits in which all the numbers end take no digits.
  const int zeros = std::countr_zero(size(first) | size(first == last ? INT64_MIN : step));
  require(std::max(size(first), size(last)) >> zeros <= uint64_t{1} << mantissa_digits(dtype), dtype,
          " does not hold the whole numbers from ", first, " to ", last,
          " exactly; make them as i64, and round with to()");
}

}  // namespace lacuna::detail
