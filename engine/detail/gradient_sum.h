#pragma once

#include <cstdint>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// Where a view lies in a contiguous tensor of that shape.
struct Place {
  Shape whole, strides;
  int64_t offset;
};

/// Zeros with `piece` in its place, for a rule to return. A GradientSum adds just the piece, where it belongs.
Tensor placed_gradient(const Tensor& piece, const Place& place);

/// The gradient of one tensor, which arrives in parts: one from each op that read it. An undefined tensor is zeros.
/// 16-bit parts are summed in float32, and rounded when the last is in.
class GradientSum {
 public:
  void expect_part() { ++missing_; }
  void add(Tensor&& part, DType dtype);
  bool is_complete() const { return missing_ == 0; }

  /// Throws if it has been changed in place since it was set.
  const Tensor& value() const;
  Tensor take();
  void set(Tensor value);

 private:
  Tensor value_;
  uint64_t version_ = 0;
  int64_t missing_ = 0;
};

}  // namespace lacuna::detail
