#include "lacuna/nn/vision.h"

#include <cmath>

#include "lacuna/nn/detail/weights.h"
#include "lacuna/ops/image.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/create.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::nn {

using namespace detail;

namespace {

double bound_for(const Shape& filter) { return 1 / std::sqrt(filter[1] * filter[2] * filter[3]); }

Tensor initial_filter(int64_t in, int64_t out, int64_t size, int64_t groups) {
  const OpScope scope("Conv2d");
  require(in > 0 && size > 0 && groups > 0 && in % groups == 0 && out % groups == 0, in, " and ", out,
          " channels with filters of size ", size, " do not divide into ", groups, " groups");
  const Shape shape(out, in / groups, size, size);
  return uniform_within(shape, bound_for(shape));
}

}  // namespace

Conv2d::Conv2d(int64_t in_channels, int64_t out_channels, int64_t size, Conv2dLayerOptions options)
    : weight(add_parameter("weight", initial_filter(in_channels, out_channels, size, options.groups))),
      bias(add_parameter("bias", options.bias ? uniform_within({out_channels}, bound_for(weight.shape())) : Tensor())),
      options_(options) {}

Tensor Conv2d::operator()(const TensorArg& x) const {
  const OpScope scope("Conv2d", x);
  require_float(x, "x");
  return conv2d(x, weight_for(x, weight), bias, {options_.stride, options_.padding, options_.groups});
}

QuadTreeAttention::QuadTreeAttention(int64_t width, int64_t heads, const std::vector<int>& topk,
                                     QuadTreeAttentionOptions options)
    : q_proj(width, width),
      k_proj(width, width),
      v_proj(width, width),
      out_proj(width, width),
      level_logits(add_parameter(
          "level_logits", options.variant == QuadTreeVariant::b ? standard_normal({topk.size() + 1}) : Tensor())),
      heads_(heads),
      topk_(topk) {
  const OpScope scope("QuadTreeAttention");
  const int64_t reach = options.position_reach;
  require(heads > 0 && width % heads == 0, "width ", width, " does not divide into ", heads, " heads");
  require(reach >= 0 && reach <= INT32_MAX, "position_reach cannot be ", reach);
  require(level_logits.defined() || (!options.position_filter && reach == 0), "only variant B has position terms");
  add_module("q_proj", q_proj);
  add_module("k_proj", k_proj);
  add_module("v_proj", v_proj);
  add_module("out_proj", out_proj);
  for (std::size_t level = 0; level <= topk.size(); ++level) {
    if (reach > 0)
      position_terms_.position_biases.push_back(
          add_parameter(text("position_bias", level), zeros({heads, 2 * reach + 1, 2 * reach + 1})));
    if (!options.position_filter) continue;
    position_terms_.position_filters.push_back(
        add_parameter(text("position_filter", level), uniform_within({width, 3, 3}, 1.0 / 3)));
    position_terms_.position_filter_biases.push_back(
        add_parameter(text("position_filter_bias", level), zeros({width})));
  }
}

Tensor QuadTreeAttention::operator()(const TensorArg& x, const Tensor& context) const {
  const OpScope scope("QuadTreeAttention", x);
  const auto heads = [&](const Linear& projection, const Tensor& map) {
    require(map.defined() && map.dim() == 4, "a map must be [B, rows, columns, width]");
    return reshape(projection(map), {map.size(0), map.size(1), map.size(2), heads_, map.size(3) / heads_});
  };
  const Tensor other = context.defined() ? context : Tensor(x);
  const std::vector<QuadTreeLevel> levels = quadtree_pyramid(heads(q_proj, x), heads(k_proj, other),
                                                             heads(v_proj, other), static_cast<int>(topk_.size()) + 1);
  return out_proj(flatten(level_logits.defined() ? quadtree_attention_b(levels, topk_, level_logits, position_terms_)
                                                 : quadtree_attention_a(levels, topk_),
                          3));
}

}  // namespace lacuna::nn
