#include "lacuna/nn/layers.h"

#include <cmath>

#include "lacuna/engine/modes.h"
#include "lacuna/nn/detail/weights.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/detail/definition.h"
#include "lacuna/ops/detail/fusing.h"
#include "lacuna/ops/detail/products.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/dropout.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/fuse.h"
#include "lacuna/ops/in_place.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/norm.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/create.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::nn {

using namespace detail;

namespace {

Tensor initial_linear(const Shape& shape, int64_t in_features) {
  const OpScope scope("Linear");
  return uniform_within(shape, in_features > 0 ? 1 / std::sqrt(static_cast<double>(in_features)) : 0);
}

/// A GPU's 16-bit products are so fast that the passes between them count. Master weights are copied anyway.
bool trains_as_one_op(const Tensor& x, const Activation& activation) {
  require_float(x, "x");
  return is_grad_enabled() && x.device().is_cuda() && x.dtype() != compute_dtype(x.dtype()) && is_known(activation);
}

// BatchNorm takes x as [outer, channels, inner], and what belongs to a channel as [channels, 1].

Tensor channel_sums(const Tensor& x) { return unsqueeze(sum(x, {0, 2}), 1); }
Tensor channel_means(const Tensor& x) { return unsqueeze(mean(x, {0, 2}), 1); }

Tensor normalised(const Tensor& x, const Tensor& centre, const Tensor& factor, const Tensor& bias) {
  return fuse_over(x, [&] { return to((widened(x) - centre) * factor + widened(bias), x.dtype()); });
}

struct BatchStatistics {
  explicit BatchStatistics(const Tensor& x)
      : centre(x.dtype() == compute_dtype(x.dtype()) ? channel_means(x)
                                                     : fuse_over(x, [&] { return channel_means(widened(x)); })),
        variance(fuse_over(x, [&] { return channel_means(pow(widened(x) - centre, 2)); })) {}

  Tensor centre, variance;
};

/// The op has saved x, the weight, the bias, the batch's means, the inverses of its deviations, and those times the
/// weight.
std::vector<Tensor> batch_norm_gradients(const RuleContext& c, double eps) {
  if (is_grad_enabled()) {
    return differentiate_definition(c, 3, [eps](const auto& in) {
      const BatchStatistics batch(in[0]);
      return normalised(in[0], batch.centre, rsqrt(batch.variance + eps) * widened(in[1]), in[2]);
    });
  }
  const Tensor &x = c.saved[0], &centre = c.saved[3], &scale = c.saved[4], &factor = c.saved[5];
  const std::vector<Tensor> sums = fuse_over(x, [&] {
    const Tensor grad = widened(c.grad);
    return std::vector{channel_sums(grad * (widened(x) - centre)), channel_sums(grad)};
  });
  const Tensor of_weight = sums[0] * scale, &of_bias = sums[1];
  std::vector<Tensor> gradients{{}, to(of_weight, c.saved[1].dtype()), to(of_bias, c.saved[2].dtype())};
  if (!c.needs(0)) return gradients;
  const auto count = static_cast<double>(x.size(0) * x.size(2));
  const Tensor slope = of_weight * scale / count, level = of_bias / count;
  gradients[0] =
      fuse_over(x, [&] { return to((widened(c.grad) - level - (widened(x) - centre) * slope) * factor, x.dtype()); });
  return gradients;
}

}  // namespace

Linear::Linear(int64_t in_features, int64_t out_features, LinearOptions options)
    : weight(add_parameter("weight", initial_linear({out_features, in_features}, in_features))),
      bias(add_parameter("bias", options.bias ? initial_linear({out_features}, in_features) : Tensor())) {}

Linear::Linear(const Tensor& shared_weight, const Tensor& shared_bias)
    : weight(add_parameter("weight", shared_weight)), bias(add_parameter("bias", shared_bias)) {
  require(weight.defined() && weight.dim() == 2, "Linear: the weight must be [out, in]");
}

Tensor Linear::operator()(const TensorArg& x) const {
  const OpScope scope("Linear", x);
  require_float(x, "x");
  return linear(x, weight, bias);
}

Embedding::Embedding(int64_t count, int64_t width, EmbeddingOptions options)
    : weight(add_parameter("weight", standard_normal({count, width}))), options_(options) {}

Tensor Embedding::operator()(const TensorArg& index) const { return embedding(index, weight, options_); }

Norm::Norm(int64_t width, NormKind kind, double eps, bool has_bias)
    : weight(add_parameter("weight", ones({width}))),
      bias(add_parameter("bias", has_bias ? zeros({width}) : Tensor())),
      kind_(kind),
      eps_(eps) {}

Tensor Norm::operator()(const TensorArg& x) const {
  return (kind_ == NormKind::layer ? layer_norm : rms_norm)(x, {weight, bias, eps_});
}

BatchNorm::BatchNorm(int64_t channels, BatchNormOptions options)
    : weight(add_parameter("weight", ones({channels}))),
      bias(add_parameter("bias", zeros({channels}))),
      running_mean(add_statistic("running_mean", zeros({channels}))),
      running_var(add_statistic("running_var", ones({channels}))),
      num_batches_tracked(add_buffer("num_batches_tracked", zeros({}, DType::i64))),
      options_(options) {
  const OpScope scope("BatchNorm");
  require_probability(options.momentum, "momentum");
  require(options.eps >= 0, "eps must not be negative, but is ", options.eps);
}

Tensor BatchNorm::operator()(const TensorArg& x) const {
  const OpScope scope("BatchNorm", x);
  require_float(x, "x");
  require(x.dim() >= 2 && x.size(1) == weight.numel(), "x must be [B, ", weight.numel(), ", ...], not ", x.shape());
  require_parameter_for(x, weight, "weight", weight.shape());
  // Images whose channels lie together in memory stay so.
  const Shape planes(x.size(0), x.size(1), product(x.shape(), 2, x.dim())), column(x.size(1), 1);
  const bool has_pixels = planes[2] > 1 && planes[1] > 1 && x.strides()[1] == 1;
  const Tensor lines = has_pixels ? reshape(transpose(reshape(x, planes), 1, 2), {planes[0] * planes[2], planes[1], 1})
                                  : reshape(x, planes);
  const Tensor gain = reshape(weight, column), shift = reshape(bias, column);
  Tensor out;
  if (is_training()) {
    const auto count = static_cast<double>(planes[0] * planes[2]);
    require(count > 1, "training needs more than one value for each channel, but x has shape ", x.shape());
    const BatchStatistics batch(alias(lines));
    const Tensor scale = rsqrt(batch.variance + options_.eps), factor = scale * widened(alias(gain));
    // A checkpoint's second call must not count the batch again.
    if (!is_recomputing()) {
      const NoGrad no_grad;
      const auto update = [&](const Tensor& running, const Tensor& latest, double correction) {
        const Tensor share = flatten(latest) * (options_.momentum * correction);
        running *= 1 - options_.momentum;
        running += share;
      };
      update(running_mean, batch.centre, 1);
      update(running_var, batch.variance, count / (count - 1));
      num_batches_tracked += 1;
    }
    out = record("BatchNorm", normalised(alias(lines), batch.centre, factor, alias(shift)), {lines, gain, shift},
                 {lines, gain, shift, batch.centre, scale, factor},
                 [eps = options_.eps](const RuleContext& c) { return batch_norm_gradients(c, eps); });
  } else {
    // A later batch may change the statistics before this one's backward pass.
    out = normalised(lines, clone(reshape(running_mean, column)),
                     rsqrt(reshape(running_var, column) + options_.eps) * widened(gain), shift);
  }
  if (has_pixels) out = transpose(reshape(out, {planes[0], planes[2], planes[1]}), 1, 2);
  return owning(reshape(out, x.shape()));
}

Dropout::Dropout(double p) : p_(p) {
  const OpScope scope("Dropout");
  require_probability(p, "p");
}

Tensor Dropout::operator()(const TensorArg& x) const { return dropout(x, is_training() ? p_ : 0); }

MLP::MLP(int64_t in_features, int64_t hidden_features, int64_t out_features, const MLPOptions& options)
    : fc1(in_features, options.gated ? Shape(2, hidden_features).numel() : hidden_features, {.bias = options.bias}),
      fc2(hidden_features, out_features, {.bias = options.bias}),
      activation_(options.activation) {
  require(activation_ != nullptr, "MLP: the activation is empty");
  add_module("fc1", fc1);
  add_module("fc2", fc2);
}

Tensor MLP::operator()(const TensorArg& x) const { return added_to({}, x); }

Tensor MLP::added_to(const Tensor& residual, const TensorArg& x) const {
  const OpScope scope("MLP", x);
  if (trains_as_one_op(x, activation_))
    return feed_forward(x, {fc1.weight, fc1.bias, fc2.weight, fc2.bias}, activation_, residual);
  const int64_t hidden = fc2.weight.size(1);
  const auto gated = [&](const Tensor& both) {
    return fuse_if(pays_to_fuse(both), [&] {
      const std::vector<Tensor> halves = split(both, hidden, -1);
      return activation_(halves[0]) * halves[1];
    });
  };
  const Tensor bent = fc1.weight.size(0) == hidden ? activation_(fc1(x)) : gated(fc1(x));
  return linear_plus(residual, bent, fc2.weight, fc2.bias);
}

GatedMLP::GatedMLP(int64_t width, int64_t hidden_features, const GatedMLPOptions& options)
    : gate_proj(width, hidden_features, {.bias = options.bias}),
      up_proj(width, hidden_features, {.bias = options.bias}),
      down_proj(hidden_features, width, {.bias = options.bias}),
      activation_(options.activation) {
  require(activation_ != nullptr, "GatedMLP: the activation is empty");
  add_module("gate_proj", gate_proj);
  add_module("up_proj", up_proj);
  add_module("down_proj", down_proj);
}

Tensor GatedMLP::operator()(const TensorArg& x) const {
  const OpScope scope("GatedMLP", x);
  if (trains_as_one_op(x, activation_)) {
    return feed_forward(
        x, {gate_proj.weight, gate_proj.bias, up_proj.weight, up_proj.bias, down_proj.weight, down_proj.bias},
        activation_);
  }
  const Tensor gate = gate_proj(x), up = up_proj(x);
  return down_proj(fuse([&] { return activation_(gate) * up; }));
}

}  // namespace lacuna::nn
