#pragma once

#include <cstdint>
#include <memory>

#include "lacuna/tensor/device.h"
#include "lacuna/tensor/dtype.h"
#include "lacuna/tensor/shape.h"

// What kernels have in place of Tensor, so that they can call no op, and an edit to Tensor recompiles none of them.

namespace lacuna {

class Tensor;

namespace detail {

/// The elements of a contiguous tensor, which must outlive this.
class RawArray {
 public:
  RawArray() = default;
  RawArray(const Tensor& x);

  bool defined() const { return numel_ >= 0; }
  void* data_ptr() const { return data_; }
  DType dtype() const { return dtype_; }
  int64_t size(int dim) const { return shape_[dim]; }
  int64_t numel() const { return numel_; }

 private:
  void* data_ = nullptr;
  DType dtype_ = DType::f32;
  int64_t numel_ = -1;
  Shape shape_;
};

template <class T>
T* elements(const RawArray& x) {
  return static_cast<T*>(x.data_ptr());
}

/// An array that a kernel allocates, as scratch or as a result whose size only it knows.
class Buffer : public RawArray {
 public:
  Buffer() = default;
  /// Uninitialised.
  Buffer(const Shape& shape, DType dtype, Device device);
  static Buffer zeros(const Shape& shape, DType dtype, Device device);
  static Buffer from_host(const void* data, std::size_t bytes, Device device);

  const Tensor& tensor() const { return *owner_; }

 private:
  explicit Buffer(const Tensor& x);

  std::shared_ptr<const Tensor> owner_;
};

}  // namespace detail
}  // namespace lacuna
