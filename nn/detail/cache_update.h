#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "lacuna/nn/kv_cache.h"

namespace lacuna::detail {

struct CacheSources;

/// Summary i stands for the `length` tokens from i * stride on.
struct Spans {
  bool operator==(const Spans&) const = default;
  int64_t count_in(int64_t tokens) const { return tokens < length ? 0 : (tokens - length) / stride + 1; }

  int64_t length = 0, stride = 0;
};

/// What one call of a module does to its cache, which may be null. If an exception ends the scope, it is undone.
class CacheUpdate {
 public:
  using Tensors = const std::vector<Tensor>&;

  explicit CacheUpdate(nn::KVCache* cache);
  CacheUpdate(const CacheUpdate&) = delete;
  CacheUpdate& operator=(const CacheUpdate&) = delete;
  ~CacheUpdate();

  /// Appends tokens that these weights projected, and returns all so far. The earlier ones cannot be projected again,
  /// so it is an Error if they came from other weights.
  Tensor tokens(const Tensor& fresh, Tensors weights) const;
  /// Likewise for KVCache::attend().
  Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionStructure& structure,
                const AttentionOptions& options, Tensors weights) const;

  /// All the summaries [..., count, width] of some inputs [..., tokens, width]. The cache gives those whose tokens and
  /// weights are still the same, and summarise(first) gives the rest.
  Tensor summaries(Tensors inputs, Tensors weights, Spans spans,
                   const std::function<Tensor(int64_t first)>& summarise) const;

 private:
  nn::KVCache* cache_;
  // What it held before.
  Tensor store_;
  int64_t size_ = 0;
  std::shared_ptr<const CacheSources> sources_;
  int exceptions_;
};

}  // namespace lacuna::detail
