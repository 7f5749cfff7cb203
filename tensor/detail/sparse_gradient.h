#pragma once

#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {

/// Stands in for the memory of a gradient that is mostly zeros. To any op it is an ordinary tensor, since the zeros
/// are written out as soon as someone asks for its address. Only what knows of this class saves the time.
class SparseGradient : public Deferred {
 public:
  /// Null unless x is the whole of one, in its own shape.
  static SparseGradient* of(const Tensor& x) {
    auto* found = x.defined() ? dynamic_cast<SparseGradient*>(impl(x).storage->deferred.get()) : nullptr;
    return found != nullptr && impl(x).shape == found->shape && x.is_contiguous() ? found : nullptr;
  }

  explicit SparseGradient(const Shape& whole) : shape(whole) {}

  bool is_pending() const final { return false; }
  /// Another, which shares no memory with this one.
  virtual Tensor copy() = 0;
  /// Adds one of the same shape and dtype by taking its parts. Nothing else may be able to reach either.
  virtual void absorb(SparseGradient& other) = 0;

  const Shape shape;
};

/// A contiguous copy, which is sparse if the gradient is.
inline Tensor copied_gradient(const Tensor& gradient) {
  SparseGradient* sparse = SparseGradient::of(gradient);
  return sparse != nullptr ? sparse->copy() : cloned(gradient);
}

/// The gradient itself if nothing else can reach its memory, or else such a copy.
inline Tensor own_gradient(const Tensor& gradient) {
  return is_exclusive(gradient) ? owning(gradient) : copied_gradient(gradient);
}

}  // namespace lacuna::detail
