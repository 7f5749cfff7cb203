#pragma once

#include "lacuna/ops/detail/window_kernels.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail {

/// A size along one axis of an image, which kernels hold in an int.
inline int checked_size(int64_t value, const char* name, int least) {
  require(value >= least && value <= INT32_MAX, name, " must be from ", least, " to ", INT32_MAX, ", not ", value);
  return static_cast<int>(value);
}

/// It has no outputs if the window does not fit.
inline Slide slide_along(int64_t length, int64_t size, int64_t stride, int64_t padding, int64_t dilation = 1) {
  Slide slide{.in = checked_size(length, "the length of an axis", 0),
              .out = 0,
              .size = checked_size(size, "the size of a window", 0),
              .stride = checked_size(stride, "stride", 1),
              .padding = checked_size(padding, "padding", 0),
              .dilation = checked_size(dilation, "dilation", 1)};
  const int64_t room = checked_size(length + 2 * padding, "the padded length", 0) - (size - 1) * dilation;
  if (size > 0 && room > 0) slide.out = static_cast<int>(ceil_div(room, stride));
  mark_numbers({1.0 * slide.size, 1.0 * slide.stride, 1.0 * slide.padding, 1.0 * slide.dilation});
  return slide;
}

}  // namespace lacuna::detail
