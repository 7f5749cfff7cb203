#pragma once

#include "lacuna/nn/kv_cache.h"
#include "lacuna/nn/module.h"

namespace lacuna::detail {
class Documents;
}

namespace lacuna::nn {

struct MoBAOptions {
  int block_size = 128;
  int blocks = 8;  ///< For each token and head, its own among them.
};

/// Mixture of block attention (Lu and others, 2025). A token attends to its own block of keys, and to the earlier ones
/// whose mean key it matches best. It has no weights.
///
/// q is [..., H, M, D], for the last M of the N tokens that k and v hold. In decoding, give it a cache of its own, in
/// which it keeps the means of the finished blocks. It computes again those whose keys have changed.
class MoBA : public Module {
 public:
  explicit MoBA(MoBAOptions options = {});

  Tensor operator()(const TensorArg& q, const Tensor& k, const Tensor& v, KVCache* cache = nullptr) const;
  /// For packed documents and padding, each of which gives what it gives alone. `within` is what dense attention would
  /// be given: a causal pattern, or ranges from the start of each token's document to that token. Padding is a document
  /// of its own, or has empty ranges. Unless it is patterns::causal(), the cache is not used.
  Tensor operator()(const TensorArg& q, const Tensor& k, const Tensor& v, const AttentionStructure& within,
                    KVCache* cache = nullptr) const;
  /// What it attends to, for a picture or for attention() with options.
  Selection select(const TensorArg& q, const Tensor& k, KVCache* cache = nullptr) const;

 private:
  Tensor attend(const TensorArg& q, const Tensor& k, const Tensor& v, const AttentionStructure* within,
                KVCache* cache) const;
  Selection choose(const Tensor& q, const Tensor& k, const detail::Documents& documents, KVCache* cache) const;

  MoBAOptions options_;
};

}  // namespace lacuna::nn
