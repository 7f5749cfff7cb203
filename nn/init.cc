#include "lacuna/nn/init.h"

#include <cmath>

#include "lacuna/engine/modes.h"
#include "lacuna/nn/detail/weights.h"
#include "lacuna/ops/in_place.h"
#include "lacuna/tensor/create.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna {

using namespace detail;

namespace {

thread_local bool skips_init = false;

Tensor filled(const Tensor& x, Tensor (*draw)(const Shape&, TensorOptions), double shift, double scale) {
  require_float(x, "the tensor");
  require(std::isfinite(shift) && std::isfinite(scale) && scale >= 0,
          "the numbers must be finite, and their spread not negative, but it is ", scale, " from ", shift);
  const NoGrad no_grad;
  return copy_(x, shift + scale * draw(x.shape(), {compute_dtype(x.dtype()), x.device()}));
}

/// With a variance of gain^2 / fan, where the fan is that in, or the mean of both.
Tensor by_fan(std::string_view name, const TensorArg& weight, double gain, bool with_fan_out, bool is_uniform) {
  const OpScope scope(name, weight);
  require(weight.dim() >= 2, "the weight must be [out, in, ...], not ", weight.shape());
  const auto in = static_cast<double>(weight.size(1)), out = static_cast<double>(weight.size(0));
  const double taps = weight.numel() == 0 ? 0 : static_cast<double>(weight.numel()) / (in * out);
  const double fan = (with_fan_out ? (in + out) / 2 : in) * taps;
  const double deviation = fan > 0 ? gain / std::sqrt(fan) : 0, bound = std::numbers::sqrt3 * deviation;
  return is_uniform ? nn::init::uniform_(weight, -bound, bound) : nn::init::normal_(weight, 0, deviation);
}

}  // namespace

Tensor detail::uniform_within(const Shape& shape, double bound) {
  return skips_init ? full(shape, NAN) : (2 * rand(shape) - 1) * bound;
}

Tensor detail::standard_normal(const Shape& shape) { return skips_init ? full(shape, NAN) : randn(shape); }

nn::SkipInit::SkipInit() : previous_(std::exchange(skips_init, true)) {}
nn::SkipInit::~SkipInit() { skips_init = previous_; }

namespace nn::init {

Tensor uniform_(const TensorArg& x, double low, double high) {
  const OpScope scope("uniform_", x);
  return filled(x, rand, low, high - low);
}

Tensor normal_(const TensorArg& x, double mean, double deviation) {
  const OpScope scope("normal_", x);
  return filled(x, randn, mean, deviation);
}

Tensor constant_(const TensorArg& x, double value) {
  const OpScope scope("constant_", x);
  const NoGrad no_grad;
  return fill_(x, value);
}

Tensor xavier_uniform_(const TensorArg& weight, double gain) {
  return by_fan("xavier_uniform_", weight, gain, true, true);
}
Tensor xavier_normal_(const TensorArg& weight, double gain) {
  return by_fan("xavier_normal_", weight, gain, true, false);
}
Tensor kaiming_uniform_(const TensorArg& weight, double gain) {
  return by_fan("kaiming_uniform_", weight, gain, false, true);
}
Tensor kaiming_normal_(const TensorArg& weight, double gain) {
  return by_fan("kaiming_normal_", weight, gain, false, false);
}

}  // namespace nn::init
}  // namespace lacuna
