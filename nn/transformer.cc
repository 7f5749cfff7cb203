#include "lacuna/nn/transformer.h"

#include <cmath>

#include "lacuna/nn/detail/cache_update.h"
#include "lacuna/nn/detail/weights.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::nn {

using namespace detail;
using std::int64_t;

namespace {

/// The width of q, k and v together.
int64_t projected_width(int64_t width, int64_t heads, const MultiheadAttentionOptions& options) {
  const OpScope scope("MultiheadAttention");
  require(width > 0 && width <= INT32_MAX && heads > 0 && width % heads == 0, "width ", width, " does not divide into ",
          heads, " heads");
  const int64_t kv_heads = options.kv_heads == 0 ? heads : options.kv_heads;
  require(kv_heads > 0 && heads % kv_heads == 0, "kv_heads is ", kv_heads, ", which does not divide the ", heads,
          " heads");
  require_probability(options.dropout, "dropout");
  return width + 2 * kv_heads * (width / heads);
}

/// Glorot's uniform.
Tensor initial_projection(int64_t rows, int64_t columns) {
  return uniform_within({rows, columns}, std::sqrt(6 / static_cast<double>(rows + columns)));
}

void require_tokens(const Tensor& x, const char* name, int64_t width) {
  require_float(x, name);
  require(x.dim() >= 2 && x.size(-1) == width, name, " must be [..., tokens, ", width, "], not ", x.shape());
}

}  // namespace

MultiheadAttention::MultiheadAttention(int64_t width, int64_t heads, MultiheadAttentionOptions options)
    : in_proj_weight(
          add_parameter("in_proj_weight", initial_projection(projected_width(width, heads, options), width))),
      in_proj_bias(add_parameter("in_proj_bias", options.bias ? zeros({in_proj_weight.size(0)}) : Tensor())),
      out_proj(width, width, {.bias = options.bias}),
      width_(width),
      head_width_(width / heads),
      kv_width_((in_proj_weight.size(0) - width) / 2),
      dropout_(options.dropout) {
  add_module("out_proj", out_proj);
  if (options.bias) fill(out_proj.bias, 0);
}

Tensor MultiheadAttention::attend(const Tensor& q, const Tensor& k, const Tensor& v, const Pattern& pattern,
                                  AttentionOptions options) const {
  require(options.dropout == 0, "give the dropout to the module's constructor, so that eval() can turn it off");
  options.dropout = is_training() ? dropout_ : 0;
  const auto heads = [&](const Tensor& x) {
    return transpose(reshape(x, concatenated(leading(x.shape(), 1), {x.size(-1) / head_width_, head_width_})), -3, -2);
  };
  const Tensor mixed = attention(heads(q), heads(k), heads(v), pattern, options);
  return out_proj(flatten(transpose(mixed, -3, -2), -2));
}

Tensor MultiheadAttention::operator()(const TensorArg& x, const Pattern& pattern, KVCache* cache) const {
  return (*this)(x, pattern, AttentionOptions(), cache);
}

Tensor MultiheadAttention::operator()(const TensorArg& x, const Pattern& pattern, const AttentionOptions& options,
                                      KVCache* cache) const {
  const OpScope scope("MultiheadAttention", x);
  require_tokens(x, "x", width_);
  const Tensor projected = linear(x, in_proj_weight, in_proj_bias);
  if (cache == nullptr) {
    const std::vector<Tensor> qkv = split_with_sizes(projected, {width_, kv_width_, kv_width_}, -1);
    return attend(qkv[0], qkv[1], qkv[2], pattern, options);
  }
  const CacheUpdate update(cache);
  const std::vector<Tensor> kv = split(
      update.tokens(narrowed(projected, -1, width_, 2 * kv_width_), {in_proj_weight, in_proj_bias}), kv_width_, -1);
  return attend(narrowed(projected, -1, 0, width_), kv[0], kv[1], pattern, options);
}

Tensor MultiheadAttention::operator()(const TensorArg& x, const Tensor& context, const Pattern& pattern) const {
  return (*this)(x, context, pattern, AttentionOptions());
}

Tensor MultiheadAttention::operator()(const TensorArg& x, const Tensor& context, const Pattern& pattern,
                                      const AttentionOptions& options) const {
  const OpScope scope("MultiheadAttention", x);
  require_tokens(x, "x", width_);
  require_tokens(context, "context", width_);
  const std::vector<int64_t> sizes{width_, 2 * kv_width_};
  const std::vector<Tensor> weights = split_with_sizes(in_proj_weight, sizes);
  const std::vector<Tensor> biases =
      in_proj_bias.defined() ? split_with_sizes(in_proj_bias, sizes) : std::vector<Tensor>(2);
  const std::vector<Tensor> kv = split(linear(context, weights[1], biases[1]), kv_width_, -1);
  return attend(linear(x, weights[0], biases[0]), kv[0], kv[1], pattern, options);
}

TransformerBlock::TransformerBlock(int64_t width, int64_t heads, const TransformerBlockOptions& options)
    : norm1(width, {options.eps, options.bias}),
      self_attn(width, heads, {options.bias, options.dropout, options.kv_heads}),
      norm2(width, {options.eps, options.bias}),
      mlp(width, options.hidden_features == 0 ? 4 * width : options.hidden_features, width,
          {options.bias, options.activation}),
      dropout_(options.dropout) {
  add_module("norm1", norm1);
  add_module("self_attn", self_attn);
  add_module("norm2", norm2);
  add_module("mlp", mlp);
  add_module("dropout", dropout_);
}

Tensor TransformerBlock::operator()(const TensorArg& x, const Pattern& pattern, KVCache* cache) const {
  return (*this)(x, pattern, AttentionOptions(), cache);
}

Tensor TransformerBlock::operator()(const TensorArg& x, const Pattern& pattern, const AttentionOptions& options,
                                    KVCache* cache) const {
  const OpScope scope("TransformerBlock", x);
  const CacheUpdate undone_if_the_mlp_throws(cache);
  const Tensor attended = x + dropout_(self_attn(norm1(x), pattern, options, cache));
  return attended + dropout_(mlp(norm2(attended)));
}

}  // namespace lacuna::nn
