#pragma once

#include <cstdint>

#include "lacuna/nn/layers.h"
#include "lacuna/sparse/evoformer.h"

// The layers of AlphaFold 2's Evoformer (Jumper and others, 2021). Each returns an update, to add to its first
// argument unless it says otherwise. A mask is optional and boolean, has that argument's shape without the width, and
// is true where it is valid.

namespace lacuna::nn {

/// Attention along L of x [B, N, L, width], whose result is gated by a sigmoid of x.
class GatedAttention : public Module {
 public:
  GatedAttention(std::int64_t width, std::int64_t heads, std::int64_t head_width);

  /// `pair_bias` is optional, and [B, L, L, heads].
  Tensor operator()(const TensorArg& x, const Tensor& pair_bias = {}, const Tensor& mask = {}) const;

  Linear qkv, gate, out_proj;

 private:
  friend class MSARowAttention;
  friend class MSAColumnAttention;
  friend class TriangleAttention;

  /// For inputs whose padding is known to be finite.
  Tensor attend(const Tensor& x, const Tensor& pair_bias, const Tensor& mask) const;

  std::int64_t heads_;
};

/// Along each sequence of an alignment [B, sequences, L, width], biased by a pair representation [B, L, L, pair_width].
class MSARowAttention : public Module {
 public:
  MSARowAttention(std::int64_t width, std::int64_t pair_width, std::int64_t heads, std::int64_t head_width);

  Tensor operator()(const TensorArg& msa, const Tensor& pair, const Tensor& mask = {}) const;

  LayerNorm norm, pair_norm;
  Linear pair_proj;
  GatedAttention attn;
};

/// Along each column of an alignment.
class MSAColumnAttention : public Module {
 public:
  MSAColumnAttention(std::int64_t width, std::int64_t heads, std::int64_t head_width);

  Tensor operator()(const TensorArg& msa, const Tensor& mask = {}) const;

  LayerNorm norm;
  GatedAttention attn;
};

enum class TriangleNode { starting, ending };

/// Edge (i, j) of a pair representation [B, L, L, width] attends to the edges (i, k) that share its starting node, with
/// a bias from (j, k); or to the edges (k, j) that share its ending node, with a bias from (k, i).
class TriangleAttention : public Module {
 public:
  TriangleAttention(std::int64_t width, std::int64_t heads, std::int64_t head_width, TriangleNode node);

  Tensor operator()(const TensorArg& pair, const Tensor& mask = {}) const;

  LayerNorm norm;
  Linear pair_proj;
  GatedAttention attn;

 private:
  TriangleNode node_;
};

enum class TriangleEdges { outgoing, incoming };

/// Edge (i, j) of a pair representation is updated from the products of the edges (i, k) and (j, k) that go out of its
/// ends, or of the edges (k, i) and (k, j) that come in.
class TriangleMultiplication : public Module {
 public:
  TriangleMultiplication(std::int64_t width, std::int64_t hidden_features, TriangleEdges edges);

  Tensor operator()(const TensorArg& pair, const Tensor& mask = {}) const;

  LayerNorm norm;
  Linear proj, proj_gate;  ///< The rows for i's edge, then for j's.
  LayerNorm out_norm;
  Linear out_proj, gate;

 private:
  TriangleEdges edges_;
};

/// From an alignment [B, sequences, L, width], an update for the pair representation [B, L, L, pair_width]: the mean,
/// over the sequences in which both are valid, of the outer product of two positions' features.
class OuterProductMean : public Module {
 public:
  OuterProductMean(std::int64_t width, std::int64_t pair_width, std::int64_t hidden_features);

  Tensor operator()(const TensorArg& msa, const Tensor& mask = {}) const;

  LayerNorm norm;
  Linear proj;  ///< The rows for the first position, then for the second.
  Linear out_proj;
};

}  // namespace lacuna::nn
