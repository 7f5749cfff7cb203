#include "lacuna/tensor/detail/raw_array.h"

#include "lacuna/tensor/create.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail {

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

}  // namespace lacuna::detail
