#pragma once

#include <cstdint>

#include "lacuna/tensor/call.h"

// Ops on images [B, channels, rows, columns], composed of simpler ops. Results keep their channels together in memory,
// so permuting one to [B, rows, columns, channels] copies nothing.

namespace lacuna {

struct Conv2dOptions {
  std::int64_t stride = 1;
  std::int64_t padding = 0;  ///< Zeros on every side.
  std::int64_t groups = 1;
};

/// The weight is [out, channels / groups, height, width] and the optional bias [out], which may be float32 beside
/// 16-bit inputs. It keeps a copy of x for each position in the filter, so it suits small filters.
Tensor conv2d(const TensorArg& x, const Tensor& weight, const Tensor& bias = {}, Conv2dOptions options = {});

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

}  // namespace lacuna
