#pragma once

#include <cstdint>

#include "lacuna/tensor/call.h"

// Ops on images [B, channels, rows, columns], and on signals [B, channels, length]. A convolution's result has its
// channels last in memory, so permuting it to [B, rows, columns, channels] copies nothing. The other ops keep x's
// layout.

namespace lacuna {

struct Conv2dOptions {
  std::int64_t stride = 1;
  std::int64_t padding = 0;  ///< Zeros on every side.
  std::int64_t groups = 1;
  std::int64_t dilation = 1;  ///< The step between the elements that a filter meets.
};
using Conv1dOptions = Conv2dOptions;

/// The weight is [out, channels / groups, height, width] and the optional bias [out], which may be float32 beside
/// 16-bit inputs.
Tensor conv2d(const TensorArg& x, const Tensor& weight, const Tensor& bias = {}, Conv2dOptions options = {});
/// Likewise for a signal, with a weight [out, channels / groups, length].
Tensor conv1d(const TensorArg& x, const Tensor& weight, const Tensor& bias = {}, Conv1dOptions options = {});

/// The mean of each square of size x size. Rows and columns left over are dropped.
Tensor avg_pool2d(const TensorArg& x, std::int64_t size);

struct MaxPool2dOptions {
  std::int64_t stride = 0;   ///< 0 for the size.
  std::int64_t padding = 0;  ///< At most half the size. It never wins.
};

/// The largest of each square of size x size. NaN wins, and ties share the gradient evenly.
Tensor max_pool2d(const TensorArg& x, std::int64_t size, MaxPool2dOptions options = {});

/// Each element as a square of factor x factor.
Tensor upsample_nearest2d(const TensorArg& x, std::int64_t factor);

enum class Interpolation { nearest, linear, cubic };

struct InterpolateOptions {
  Interpolation mode = Interpolation::nearest;
  bool align_corners = false;  ///< Lines up the centres of the first and last elements, and not their outer edges.
};

/// Resizes x [B, channels, ...] to [B, channels, sizes...], along each of those dimensions in turn. On an image the
/// modes are PyTorch's nearest, bilinear and bicubic, without antialiasing.
Tensor interpolate(const TensorArg& x, const Shape& sizes, InterpolateOptions options = {});

}  // namespace lacuna
