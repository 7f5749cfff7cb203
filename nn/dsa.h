#pragma once

#include <cstdint>
#include <optional>

#include "lacuna/nn/kv_cache.h"
#include "lacuna/nn/layers.h"
#include "lacuna/ops/loss.h"

namespace lacuna::detail {
struct IndexerHeads;
}

namespace lacuna::nn {

struct DSAIndexerOptions {
  int keys = 2048;  ///< For each token. All the heads of the attention share them.
  int heads = 4;
  int head_width = 32;
  /// So many channels of its queries and keys get rotary positions, without which it cannot tell a near token from a
  /// far one. The paper turns half of them.
  int rotary_width = 0;
  bool key_norm = false;  ///< A LayerNorm of the key, as in the paper.
};

/// The indexer of DeepSeek sparse attention (DeepSeek-AI, 2025): a few narrow heads that score every earlier token, so
/// that attention needs only the best. It learns from loss() alone, and passes no gradient to its inputs.
class DSAIndexer : public Module {
 public:
  explicit DSAIndexer(std::int64_t width, DSAIndexerOptions options = {});

  /// The keys that each of the tokens x [..., M, width] attends to. In decoding, x holds the new tokens, and a cache of
  /// the indexer's own keeps its keys of the earlier ones: truncate that with the attention's keys and values.
  Selection operator()(const TensorArg& x, KVCache* cache = nullptr) const;
  /// Only keys `within` a causal pattern or ranges, such as those of packed documents, of padding or of a window. A
  /// pattern's rows must each be one stretch of keys.
  Selection operator()(const TensorArg& x, const AttentionStructure& within, KVCache* cache = nullptr) const;

  /// For each token, the KL divergence of the indexer's softmax from the weights of causal attention with these q
  /// [..., H, M, D] and k, averaged over the heads. Given what was `chosen`, both are restricted to that. Given
  /// nothing, or the ranges of documents, they are dense, as for warming up, which takes M * M numbers for each head.
  Tensor loss(const TensorArg& x, const Tensor& q, const Tensor& k, const std::optional<Selection>& chosen = {},
              LossOptions options = {}) const;

  Linear query, key;
  Linear head_weights;
  std::optional<LayerNorm> key_norm;

 private:
  /// For tokens that begin at this position.
  detail::IndexerHeads project(const Tensor& x, std::int64_t first) const;
  Selection choose(const TensorArg& x, const AttentionStructure* within, KVCache* cache) const;

  DSAIndexerOptions options_;
};

}  // namespace lacuna::nn
