#pragma once

#include <cstdint>
#include <optional>

#include "lacuna/nn/layers.h"
#include "lacuna/sparse/pattern.h"

// Attention along a graph's edges, with the names and the weights of PyTorch Geometric's layers. They take the nodes'
// features [N, in] and a pattern [N, N] whose rows are the edges' targets, and give [N, heads * out]. The edges'
// features are [nnz, edge_dim], in the order of the pattern's entries. No layer stores anything for each edge and
// channel.

namespace lacuna::nn {

struct GATConvOptions {
  std::int64_t heads = 1;
  bool concat = true;  ///< Otherwise the result [N, out] is the mean of the heads.
  double negative_slope = 0.2;
  double dropout = 0;  ///< Of the attention weights.
  bool add_self_loops = true;
  std::int64_t edge_dim = 0;  ///< Only GATConv takes edges' features, and then adds no loops.
  bool bias = true;
};

/// The layer of Velickovic and others (2018), whose score is a term for the source plus a term for the target.
class GATConv : public Module {
 public:
  GATConv(std::int64_t in_channels, std::int64_t out_channels, const GATConvOptions& options = {});

  Tensor operator()(const TensorArg& x, const Pattern& edges, const Tensor& edge_attr = {}) const;

  Linear lin;
  std::optional<Linear> lin_edge;
  const Tensor att_src, att_dst, att_edge;  ///< [1, heads, out]
  const Tensor bias;

 private:
  GATConvOptions options_;
};

/// The layer of Brody, Alon and Yahav (2022), whose score is att . leaky_relu(lin_l(source) + lin_r(target)).
class GATv2Conv : public Module {
 public:
  GATv2Conv(std::int64_t in_channels, std::int64_t out_channels, const GATConvOptions& options = {});

  Tensor operator()(const TensorArg& x, const Pattern& edges) const;

  Linear lin_l, lin_r;
  const Tensor att;  ///< [1, heads, out]
  const Tensor bias;

 private:
  GATConvOptions options_;
};

struct TransformerConvOptions {
  std::int64_t heads = 1;
  bool concat = true;
  double dropout = 0;
  std::int64_t edge_dim = 0;  ///< lin_edge of an edge's features joins both its key and its value.
  bool bias = true;
  bool root_weight = true;  ///< Adds lin_skip of the node's own features.
};

/// The layer of Shi and others (2021), whose score is a scaled dot product.
class TransformerConv : public Module {
 public:
  TransformerConv(std::int64_t in_channels, std::int64_t out_channels, const TransformerConvOptions& options = {});

  Tensor operator()(const TensorArg& x, const Pattern& edges, const Tensor& edge_attr = {}) const;

  Linear lin_key, lin_query, lin_value;
  std::optional<Linear> lin_edge, lin_skip;

 private:
  TransformerConvOptions options_;
};

}  // namespace lacuna::nn
