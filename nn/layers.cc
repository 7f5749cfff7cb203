#include "lacuna/nn/layers.h"

#include <cmath>

#include "lacuna/engine/modes.h"
#include "lacuna/nn/detail/fusing.h"
#include "lacuna/nn/detail/weights.h"
#include "lacuna/ops/detail/feed_forward.h"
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
#include "lacuna/tensor/detail/rerun.h"

namespace lacuna::nn {

using namespace detail;
using std::int64_t;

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

LayerNorm::LayerNorm(int64_t width, LayerNormOptions options)
    : weight(add_parameter("weight", ones({width}))),
      bias(add_parameter("bias", options.bias ? zeros({width}) : Tensor())),
      eps_(options.eps) {}

Tensor LayerNorm::operator()(const TensorArg& x) const { return layer_norm(x, {weight, bias, eps_}); }

RMSNorm::RMSNorm(int64_t width, RMSNormOptions options)
    : weight(add_parameter("weight", ones({width}))), eps_(options.eps) {}

Tensor RMSNorm::operator()(const TensorArg& x) const { return rms_norm(x, {.weight = weight, .eps = eps_}); }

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
  const Tensor wide = widened(transpose(x, 1, -1));
  Tensor centred, variance;
  if (is_training()) {
    const auto count = static_cast<double>(product(wide.shape(), 0, x.dim() - 1));
    require(count > 1, "training needs more than one value for each channel, but x has shape ", x.shape());
    const Dims others(arange(x.dim() - 1).to_vector<int>());
    const Tensor centre = mean(wide, others);
    centred = wide - centre;
    variance = var(wide, others, {.correction = 0});
    // A checkpoint's second call must not count the batch again.
    if (Rerun::current() == nullptr) {
      const NoGrad no_grad;
      copy_(running_mean, running_mean * (1 - options_.momentum) + centre * options_.momentum);
      copy_(running_var, running_var * (1 - options_.momentum) + variance * (options_.momentum * count / (count - 1)));
      num_batches_tracked += 1;
    }
  } else {
    centred = wide - running_mean;
    variance = running_var;
  }
  const Tensor out = centred * (rsqrt(variance + options_.eps) * widened(weight)) + widened(bias);
  return owning(transpose(to(out, x.dtype()), 1, -1));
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

Tensor MLP::operator()(const TensorArg& x) const {
  const OpScope scope("MLP", x);
  if (trains_as_one_op(x, activation_))
    return feed_forward(x, {fc1.weight, fc1.bias, fc2.weight, fc2.bias}, activation_);
  const int64_t hidden = fc2.weight.size(1);
  if (fc1.weight.size(0) == hidden) return fc2(activation_(fc1(x)));
  const Tensor both = fc1(x);
  return fc2(fuse_if(pays_to_fuse(both), [&] {
    const std::vector<Tensor> halves = split(both, hidden, -1);
    return activation_(halves[0]) * halves[1];
  }));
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
