#pragma once

#include <cstdint>
#include <memory>

#include "lacuna/nn/layers.h"
#include "lacuna/sparse/attention.h"
#include "lacuna/sparse/pattern.h"

namespace lacuna::detail {
class CacheUpdate;
struct CacheSources;
}  // namespace lacuna::detail

namespace lacuna::nn {

/// The keys and values of the tokens that one attention layer has seen, so that decoding computes only the new ones.
/// A layer of your own may keep one for its keys and one for its values.
///
/// A module that throws leaves the cache that it was given as it was. One that keeps tokens there refuses the cache if
/// another layer filled it, or if the weights that projected them have changed.
class KVCache {
 public:
  KVCache() = default;
  KVCache(KVCache&&) = default;
  KVCache& operator=(KVCache&&) = default;
  ~KVCache();

  /// The number of tokens.
  std::int64_t size() const { return store_.defined() ? size_ : 0; }
  void clear();

  /// Appends `fresh` [..., tokens, width] along dimension -2, and returns a view of all the tokens so far. Needs
  /// NoGrad.
  Tensor append(const Tensor& fresh);
  /// Keeps only the first tokens. Later ones overwrite the rest, in the views that append() has returned too.
  void truncate(std::int64_t size);

 private:
  friend detail::CacheUpdate;

  void before_change();

  Tensor store_;  // [..., capacity, width]
  std::int64_t size_ = 0;
  std::shared_ptr<const detail::CacheSources> sources_;  // What a module computed the contents from.
};

struct MultiheadAttentionOptions {
  bool bias = true;
  double dropout = 0;         ///< Of the attention weights.
  std::int64_t kv_heads = 0;  ///< Fewer heads for keys and values (grouped-query attention); 0 for as many.
};

/// Inputs are [..., tokens, width]. A pattern for each head or sample has the rank of [..., H, M, N].
class MultiheadAttention : public Module {
 public:
  MultiheadAttention(std::int64_t width, std::int64_t heads, MultiheadAttentionOptions options = {});

  /// Self-attention. With a cache, which needs NoGrad, the pattern is [tokens, cache->size() + tokens].
  Tensor operator()(const TensorArg& x, const Pattern& pattern, KVCache* cache = nullptr) const;
  /// Queries come from x, and keys and values from the context.
  Tensor operator()(const TensorArg& x, const Tensor& context, const Pattern& pattern) const;

  /// These pass a mask and the other options on to attention(). The dropout stays the module's own.
  Tensor operator()(const TensorArg& x, const Pattern& pattern, const AttentionOptions& options,
                    KVCache* cache = nullptr) const;
  Tensor operator()(const TensorArg& x, const Tensor& context, const Pattern& pattern,
                    const AttentionOptions& options) const;

  const Tensor in_proj_weight;  ///< The rows for q, then k, then v.
  const Tensor in_proj_bias;
  Linear out_proj;

 private:
  Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const Pattern& pattern,
                AttentionOptions options) const;

  std::int64_t width_, head_width_, kv_width_;
  double dropout_;
};

struct TransformerBlockOptions {
  bool bias = true;
  double dropout = 0;  ///< Of the attention weights, and of both branches' outputs.
  std::int64_t kv_heads = 0;
  std::int64_t hidden_features = 0;  ///< Of the MLP; 0 for 4 * width.
  std::function<Tensor(const Tensor&)> activation = gelu;
  double eps = 1e-5;
};

/// x += self_attn(norm1(x)), then x += mlp(norm2(x)).
class TransformerBlock : public Module {
 public:
  TransformerBlock(std::int64_t width, std::int64_t heads, const TransformerBlockOptions& options = {});

  Tensor operator()(const TensorArg& x, const Pattern& pattern, KVCache* cache = nullptr) const;
  Tensor operator()(const TensorArg& x, const Pattern& pattern, const AttentionOptions& options,
                    KVCache* cache = nullptr) const;

  LayerNorm norm1;
  MultiheadAttention self_attn;
  LayerNorm norm2;
  MLP mlp;

 private:
  Dropout dropout_;
};

}  // namespace lacuna::nn
