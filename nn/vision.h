#pragma once

#include <cstdint>
#include <vector>

#include "lacuna/nn/layers.h"
#include "lacuna/sparse/quadtree.h"

namespace lacuna::nn {

struct Conv2dLayerOptions {
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t groups = 1;
  bool bias = true;
};

/// On images [B, channels, rows, columns], with a square filter.
class Conv2d : public Module {
 public:
  Conv2d(std::int64_t in_channels, std::int64_t out_channels, std::int64_t size, Conv2dLayerOptions options = {});

  Tensor operator()(const TensorArg& x) const;

  const Tensor weight;  ///< [out, in / groups, size, size]
  const Tensor bias;

 private:
  Conv2dLayerOptions options_;
};

enum class QuadTreeVariant { a, b };

struct QuadTreeAttentionOptions {
  QuadTreeVariant variant = QuadTreeVariant::b;
  bool position_filter = false;  ///< LePE, for variant B on one grid.
  std::int64_t position_reach =
      0;  ///< If positive, variant B learns a bias for offsets of up to so many cells at each level.
};

/// On maps [B, rows, columns, width]. It projects them, pools the projections into a pyramid with one level more than
/// `topk` has entries, attends, and projects again. Rows and columns must be multiples of 2^topk.size().
class QuadTreeAttention : public Module {
 public:
  QuadTreeAttention(std::int64_t width, std::int64_t heads, const std::vector<int>& topk,
                    QuadTreeAttentionOptions options = {});

  /// Keys and values come from the context, whose grid may differ, or from x if there is none.
  Tensor operator()(const TensorArg& x, const Tensor& context = {}) const;

  Linear q_proj, k_proj, v_proj, out_proj;
  const Tensor level_logits;  ///< Undefined for variant A.

 private:
  std::int64_t heads_;
  std::vector<int> topk_;
  QuadTreeOptions position_terms_;
};

}  // namespace lacuna::nn
