#include "lacuna/nn/layers.h"

#include <cmath>

#include "lacuna/nn/detail/weights.h"
#include "lacuna/ops/dropout.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/norm.h"
#include "lacuna/tensor/create.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::nn {

using namespace detail;
using std::int64_t;

namespace {

Tensor initial_linear(const Shape& shape, int64_t in_features) {
  const OpScope scope("Linear");
  return uniform_within(shape, in_features > 0 ? 1 / std::sqrt(static_cast<double>(in_features)) : 0);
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

Embedding::Embedding(int64_t count, int64_t width) : weight(add_parameter("weight", randn({count, width}))) {}

Tensor Embedding::operator()(const TensorArg& index) const { return embedding(index, weight); }

LayerNorm::LayerNorm(int64_t width, LayerNormOptions options)
    : weight(add_parameter("weight", ones({width}))),
      bias(add_parameter("bias", options.bias ? zeros({width}) : Tensor())),
      eps_(options.eps) {}

Tensor LayerNorm::operator()(const TensorArg& x) const { return layer_norm(x, {weight, bias, eps_}); }

RMSNorm::RMSNorm(int64_t width, RMSNormOptions options)
    : weight(add_parameter("weight", ones({width}))), eps_(options.eps) {}

Tensor RMSNorm::operator()(const TensorArg& x) const { return rms_norm(x, {.weight = weight, .eps = eps_}); }

Dropout::Dropout(double p) : p_(p) {
  const OpScope scope("Dropout");
  require_probability(p, "p");
}

Tensor Dropout::operator()(const TensorArg& x) const { return dropout(x, is_training() ? p_ : 0); }

MLP::MLP(int64_t in_features, int64_t hidden_features, int64_t out_features, const MLPOptions& options)
    : fc1(in_features, hidden_features, {.bias = options.bias}),
      fc2(hidden_features, out_features, {.bias = options.bias}),
      activation_(options.activation) {
  require(activation_ != nullptr, "MLP: the activation is empty");
  add_module("fc1", fc1);
  add_module("fc2", fc2);
}

Tensor MLP::operator()(const TensorArg& x) const {
  const OpScope scope("MLP", x);
  return fc2(activation_(fc1(x)));
}

}  // namespace lacuna::nn
