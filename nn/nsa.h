#pragma once

#include <cstdint>
#include <optional>

#include "lacuna/nn/kv_cache.h"
#include "lacuna/nn/layers.h"

namespace lacuna::detail {
class Documents;
}

namespace lacuna::nn {

struct NSAOptions {
  int length = 32;  ///< Of the tokens that each compressed key stands for.
  int stride = 16;  ///< From one compressed key to the next. It divides the length and the block size.
  int block_size = 64;
  int blocks = 16;  ///< For each token and key head. Three are always the first, its own and the one before.
  int window = 512;
  int hidden_features = 0;  ///< Of an MLP that adds to each linear compression, for the paper's form; 0 for none.
};

/// The keys or the values of each branch. The paper gives each its own, so that none can lean on another's.
struct NSABranches {
  NSABranches(const Tensor& shared) : NSABranches(shared, shared, shared) {}
  NSABranches(Tensor to_compress, Tensor to_select, Tensor of_window)
      : compressed(std::move(to_compress)), selected(std::move(to_select)), window(std::move(of_window)) {}

  Tensor compressed, selected, window;
};

/// Native sparse attention (Yuan and others, 2025): a gated sum of attention to compressed keys, to the blocks that
/// those point to, and to a window.
///
/// q is [..., H, M, D], for the last M of the N tokens that k and v [..., Hk, N, D] hold. The gates come from those M
/// tokens' x [..., M, width]. In decoding, give it a cache of its own, in which it keeps the compressed keys and
/// values. It computes again those whose tokens or weights have changed.
class NSA : public Module {
 public:
  NSA(std::int64_t width, std::int64_t heads, std::int64_t head_width, NSAOptions options = {});

  Tensor operator()(const TensorArg& x, const Tensor& q, const NSABranches& k, const NSABranches& v,
                    KVCache* cache = nullptr) const;
  /// For packed documents and padding, as with MoBA.
  Tensor operator()(const TensorArg& x, const Tensor& q, const NSABranches& k, const NSABranches& v,
                    const AttentionStructure& within, KVCache* cache = nullptr) const;
  /// What the second of the three attends to, given the keys that are compressed.
  Selection select(const TensorArg& q, const Tensor& k) const;

  /// Each maps `length` tokens, laid end to end, to one. It starts as their mean.
  Linear compress_keys, compress_values;
  std::optional<MLP> key_mlp, value_mlp;  ///< They take the same, and start at zero.
  Linear gates;                           ///< For each head in turn: compressed, selected, window.

 private:
  Tensor attend(const TensorArg& x, const Tensor& q, const NSABranches& k, const NSABranches& v,
                const AttentionStructure* within, KVCache* cache) const;
  Tensor compress(const Linear& map, const std::optional<MLP>& mlp, const Tensor& tokens, std::int64_t first) const;
  Selection choose(const Tensor& q, const Tensor& compressed_keys, const Tensor& log_sums, std::int64_t keys,
                   const detail::Documents& documents) const;

  NSAOptions options_;
};

}  // namespace lacuna::nn
