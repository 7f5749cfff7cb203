#pragma once

#include <cstdint>
#include <memory>

#include "lacuna/sparse/attention.h"

namespace lacuna::detail {
class CacheUpdate;
struct CacheState;
}  // namespace lacuna::detail

namespace lacuna::nn {

/// The keys and values of the tokens that one attention layer has seen, so that decoding computes only the new ones.
/// A layer of your own may keep one for its keys and one for its values.
///
/// A module that throws leaves the cache that it was given as it was. One that keeps tokens there refuses the cache if
/// another layer filled it, or if the weights that projected them have changed.
class KVCache {
 public:
  /// A cache that grows as it must.
  KVCache();
  /// A cache with room for so many tokens; more are an Error. It also counts them on the device, so positions() and
  /// attend() can be part of a CapturedStep. Call its other functions between the steps.
  KVCache(std::int64_t capacity, Device device);
  KVCache(KVCache&& other) noexcept;
  KVCache& operator=(KVCache&& other) noexcept;
  ~KVCache();

  /// The number of tokens.
  std::int64_t size() const;
  /// 0 for a cache that grows.
  std::int64_t capacity() const;
  void clear();

  /// Appends `fresh` [..., tokens, width] along dimension -2, and returns a view of all the tokens so far. Needs
  /// NoGrad.
  Tensor append(const Tensor& fresh);
  /// Keeps only the first tokens. Later ones overwrite the rest, in the views that append() has returned too.
  void truncate(std::int64_t size);

  /// The positions of the next `count` tokens, as i64 on the device. Needs a capacity.
  Tensor positions(std::int64_t count) const;
  /// Appends the new tokens' k and v, and returns attention() of their queries over all the tokens so far. The
  /// structure is the pattern of the whole text, with at least `capacity` rows and columns. A mask or a bias is [...,
  /// tokens, capacity]. Needs a capacity, and NoGrad.
  Tensor attend(const TensorArg& q, const Tensor& k, const Tensor& v, const AttentionStructure& structure,
                const AttentionOptions& options = {});

 private:
  friend detail::CacheUpdate;

  std::shared_ptr<detail::CacheState> state_;  // Never null. The replays of a CapturedStep follow it.
};

}  // namespace lacuna::nn
