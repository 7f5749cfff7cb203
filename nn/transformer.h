#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "lacuna/nn/kv_cache.h"
#include "lacuna/nn/layers.h"
#include "lacuna/nn/rotary.h"
#include "lacuna/sparse/attention.h"

namespace lacuna::nn {

/// An RMSNorm of the queries, and one of the keys, before they are turned.
enum class QKNorm {
  none,
  each_head,  ///< The heads share its weight, as in Qwen 3 and Gemma 3.
  all_heads,  ///< Over a token's heads together, as in OLMo 2.
};

struct MultiheadAttentionOptions {
  bool bias = true;
  double dropout = 0;                 ///< Of the attention weights.
  std::int64_t kv_heads = 0;          ///< Fewer heads for keys and values (grouped-query attention); 0 for as many.
  std::int64_t head_width = 0;        ///< 0 for width / heads.
  std::optional<bool> out_bias = {};  ///< In place of `bias`, for out_proj.
  QKNorm qk_norm = QKNorm::none;
  double eps = 1e-5;  ///< Of those norms.
};

/// The ways to call a MultiheadAttention or a TransformerBlock for self-attention. Inputs are [..., tokens, width]. A
/// pattern for each head or sample has the rank of [..., H, M, N].
class AttentionLayer : public Module {
 public:
  /// A cache needs NoGrad. With one that grows, the pattern is [tokens, cache->size() + tokens]. With one of fixed
  /// capacity it is that of the whole text, as for KVCache::attend().
  Tensor operator()(const TensorArg& x, const AttentionStructure& structure, KVCache* cache = nullptr) const {
    return run(x, structure, nullptr, {}, cache);
  }
  /// Likewise, with the queries and keys turned by the positions of x's tokens.
  Tensor operator()(const TensorArg& x, const AttentionStructure& structure, const Rotary& rotary,
                    KVCache* cache = nullptr) const {
    return run(x, structure, &rotary, {}, cache);
  }
  /// These pass a mask and the other options on to attention(). The dropout stays the module's own.
  Tensor operator()(const TensorArg& x, const AttentionStructure& structure, const AttentionOptions& options,
                    KVCache* cache = nullptr) const {
    return run(x, structure, nullptr, options, cache);
  }
  Tensor operator()(const TensorArg& x, const AttentionStructure& structure, const Rotary& rotary,
                    const AttentionOptions& options, KVCache* cache = nullptr) const {
    return run(x, structure, &rotary, options, cache);
  }

 private:
  virtual Tensor run(const TensorArg& x, const AttentionStructure& structure, const Rotary* rotary,
                     const AttentionOptions& options, KVCache* cache) const = 0;
};

class MultiheadAttention : public AttentionLayer {
 public:
  MultiheadAttention(std::int64_t width, std::int64_t heads, MultiheadAttentionOptions options = {});

  using AttentionLayer::operator();
  /// Queries come from x, and keys and values from the context.
  Tensor operator()(const TensorArg& x, const Tensor& context, const AttentionStructure& structure,
                    const AttentionOptions& options = {}) const;

  const Tensor in_proj_weight;  ///< The rows for q, then k, then v.
  const Tensor in_proj_bias;
  Linear out_proj;
  std::optional<RMSNorm> q_norm, k_norm;
  /// If set, each is given the input of its projection, and what it returns is added to the output, as LoRA needs.
  std::function<Tensor(const Tensor&)> in_proj_adapter, out_proj_adapter;
  /// If set, it is called in place of attention(), as MoBA, NSA and DSA need. It is given the layer's input, the heads
  /// of its queries, of all its keys and of all its values, and the call's structure. The layer then takes no
  /// AttentionOptions, no dropout of the weights, and no cache of fixed capacity.
  std::function<Tensor(const Tensor& x, const Tensor& q, const Tensor& k, const Tensor& v,
                       const AttentionStructure& structure)>
      custom_attention;

 private:
  friend class TransformerBlock;

  Tensor run(const TensorArg& x, const AttentionStructure& structure, const Rotary* rotary,
             const AttentionOptions& options, KVCache* cache) const override {
    return attend_to_itself(x, structure, rotary, options, cache, {});
  }
  Tensor attend_to_itself(const TensorArg& x, const AttentionStructure& structure, const Rotary* rotary,
                          const AttentionOptions& given, KVCache* cache, const Tensor& residual) const;
  Tensor attend(const Tensor& x, const Tensor& q, const Tensor& k, const Tensor& v, const AttentionStructure& structure,
                const AttentionOptions& options) const;
  Tensor split_heads(const Tensor& x) const;
  Tensor prepared(const Tensor& heads, const std::optional<RMSNorm>& norm, const Rotary* rotary) const;
  std::vector<Tensor> prepared_parts(const Tensor& heads, const Rotary* rotary) const;
  AttentionOptions with_dropout(AttentionOptions options) const;
  Tensor project_out(const Tensor& mixed, const Tensor& residual = {}) const;

  std::int64_t heads_, kv_heads_, head_width_;
  double dropout_;
};

/// Where a block has its norms, for each of its two branches f.
enum class NormPlace {
  before_branch,  ///< x + f(norm(x)), as in GPT-2 and Llama.
  after_branch,   ///< x + norm(f(x)), as in OLMo 2.
  around_branch,  ///< x + post_norm(f(norm(x))), as in Gemma 2.
  after_sum,      ///< norm(x + f(x)), as in BERT.
};

struct TransformerBlockOptions {
  bool bias = true;    ///< Of every projection, and of LayerNorm.
  double dropout = 0;  ///< Of the attention weights, and of both branches' outputs.
  std::int64_t kv_heads = 0;
  std::int64_t hidden_features = 0;  ///< Of the MLP; 0 for 4 * width.
  std::function<Tensor(const Tensor&)> activation = gelu;
  double eps = 1e-5;
  bool gated = false;  ///< Of the MLP, which with silu is then SwiGLU.
  NormKind norm = NormKind::layer;
  NormPlace norm_place = NormPlace::before_branch;
  QKNorm qk_norm = QKNorm::none;
  std::int64_t head_width = 0;                       ///< 0 for width / heads.
  std::optional<bool> qkv_bias = {}, out_bias = {};  ///< In place of `bias`, for attention's two projections.
  std::optional<double> attention_dropout = {};      ///< In place of `dropout`, for the attention weights.
};

/// Attention, then an MLP, each added to x. By default, x += self_attn(norm1(x)), then x += mlp(norm2(x)).
class TransformerBlock : public AttentionLayer {
 public:
  TransformerBlock(std::int64_t width, std::int64_t heads, const TransformerBlockOptions& options = {});

  Norm norm1;
  MultiheadAttention self_attn;
  Norm norm2;
  MLP mlp;
  std::optional<Norm> post_norm1, post_norm2;  ///< For NormPlace::around_branch.

 private:
  Tensor run(const TensorArg& x, const AttentionStructure& structure, const Rotary* rotary,
             const AttentionOptions& options, KVCache* cache) const override;
  /// A branch is given its input, and what to add to its result or an undefined tensor.
  Tensor through(const std::function<Tensor(const Tensor&, const Tensor&)>& branch, const Tensor& x, const Norm& norm,
                 const std::optional<Norm>& post_norm) const;

  Dropout dropout_;
  bool drops_;
  NormPlace place_;
};

}  // namespace lacuna::nn
