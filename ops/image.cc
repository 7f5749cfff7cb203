#include "lacuna/ops/image.h"

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

Tensor channels_last(const Tensor& x) {
  require_defined(x, "x");
  require(x.dim() == 4, "x must be [B, channels, rows, columns], not ", x.shape());
  return permute(x, {0, 2, 3, 1});
}

/// For a tensor that the op has made.
Tensor channels_first(const Tensor& x) { return owning(permute(x, {0, 3, 1, 2})); }

void require_size(int64_t value, const char* name, int64_t least) {
  require(value >= least && value <= INT32_MAX, name, " must be from ", least, " to ", INT32_MAX, ", not ", value);
}

/// For each position in the filter, the elements that it meets.
std::vector<Tensor> taps_of(const Tensor& image, const Shape& filter, int64_t stride) {
  std::vector<Tensor> taps;
  for (int64_t y = 0; y < filter[2]; ++y) {
    const Tensor rows = slice(image, 1, y, image.size(1) - filter[2] + y + 1, stride);
    for (int64_t x = 0; x < filter[3]; ++x)
      taps.push_back(slice(rows, 2, x, image.size(2) - filter[3] + x + 1, stride));
  }
  return taps;
}

/// One filter for each channel: products of elements, with no copies.
Tensor depthwise(const std::vector<Tensor>& taps, const Tensor& weight, const Tensor& bias) {
  const Tensor columns = contiguous(transpose(flatten(widened(weight), 1), 0, 1));
  Tensor total = widened(bias);
  for (int64_t i = 0; i < std::ssize(taps); ++i) {
    const Tensor term = widened(taps[i]) * select(columns, 0, i);
    total = total.defined() ? total + term : term;
  }
  return to(total, weight.dtype());
}

}  // namespace

Tensor conv2d(const TensorArg& x, const Tensor& weight, const Tensor& bias, Conv2dOptions options) {
  const OpScope scope("conv2d", x);
  const auto [stride, padding, groups] = options;
  require_float(x, "x");
  require_alike(x, "x", weight, "weight");
  require_size(stride, "stride", 1);
  require_size(padding, "padding", 0);
  require_size(groups, "groups", 1);
  const Tensor image = pad(channels_last(x), {0, 0, padding, padding, padding, padding});
  const Shape filter = weight.shape();
  require(filter.size() == 4 && x.size(1) % groups == 0 && filter[1] == x.size(1) / groups && filter[0] % groups == 0 &&
              filter[2] > 0 && filter[3] > 0 && filter[2] <= image.size(1) && filter[3] <= image.size(2),
          "a weight of shape ", filter, " does not suit x of shape ", x.shape(), " with ", groups,
          " groups and padding ", padding);
  require_parameter_for(x, bias, "bias", {filter[0]});

  const std::vector<Tensor> taps = taps_of(image, filter, stride);
  if (groups == filter[0] && filter[1] == 1) return channels_first(depthwise(taps, weight, bias));
  const Tensor patches = stack(taps, 3), weights = flatten(permute(weight, {0, 2, 3, 1}), 1);
  if (groups == 1) return channels_first(linear(flatten(patches, 3), weights, bias));
  const int64_t outputs = filter[0] / groups;
  std::vector<Tensor> results;
  for (int64_t group = 0; group < groups; ++group) {
    const auto own = [&](const Tensor& whole, int dim, int64_t size) {
      return whole.defined() ? slice(whole, dim, group * size, (group + 1) * size) : whole;
    };
    results.push_back(linear(flatten(own(patches, 4, filter[1]), 3), own(weights, 0, outputs), own(bias, 0, outputs)));
  }
  return channels_first(cat(results, -1));
}

Tensor max_pool2d(const TensorArg& x, int64_t size, MaxPool2dOptions options) {
  const OpScope scope("max_pool2d", x);
  const int64_t padding = options.padding;
  require_float(x, "x");
  require_size(size, "size", 1);
  require_size(options.stride, "stride", 0);
  require(padding >= 0 && padding <= size / 2, "padding must be from 0 to half the size, ", size, ", not ", padding);
  Tensor image = channels_last(x);
  if (padding > 0) image = pad(image, {0, 0, padding, padding, padding, padding}, -kInfinity<double>);
  require(size <= image.size(1) && size <= image.size(2), "a square of size ", size, " does not fit x of shape ",
          x.shape(), " with padding ", padding);
  return channels_first(
      amax(stack(taps_of(image, {1, 1, size, size}, options.stride == 0 ? size : options.stride)), 0));
}

// These two go along one axis at a time, which keeps each sum, forward or backward, over one stretch of memory.

Tensor avg_pool2d(const TensorArg& x, int64_t size) {
  const OpScope scope("avg_pool2d", x);
  require_float(x, "x");
  require_size(size, "size", 1);
  Tensor image = widened(channels_last(x));
  for (const int dim : {1, 2}) {
    Shape split = image.shape();
    split[dim] /= size;
    split.insert(dim + 1, size);
    if (image.size(dim) % size != 0) image = slice(image, dim, 0, split[dim] * size);
    image = mean(reshape(image, split), dim + 1);
  }
  return channels_first(to(image, x.dtype()));
}

Tensor upsample_nearest2d(const TensorArg& x, int64_t factor) {
  const OpScope scope("upsample_nearest2d", x);
  require_size(factor, "factor", 1);
  Tensor image = channels_last(x);
  for (const int dim : {2, 1}) {
    Shape repeated = image.shape();
    repeated.insert(dim + 1, factor);
    image = flatten(clone(expand(unsqueeze(image, dim + 1), repeated)), dim, dim + 1);
  }
  return channels_first(image);
}

}  // namespace lacuna
