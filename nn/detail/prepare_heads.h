#pragma once

#include <array>
#include <vector>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// What comes between attention's projection and its product: an RMSNorm of each query and key, and rotary positions.
struct HeadPreparation {
  /// Whether prepare() takes these.
  bool suits(const Tensor& projected) const;
  /// From [..., tokens, queries + 2 * keys, width], the queries, keys and values. It is one kernel each way.
  std::vector<Tensor> prepare(const Tensor& projected) const;

  int64_t queries, keys;
  std::array<Tensor, 2> weights = {};  ///< Of the two norms, or undefined.
  std::array<double, 2> eps = {};
  Tensor cosines = {}, sines = {};  ///< A Rotary's, in float32, whose pairs lie half the width apart. Or undefined.
};

}  // namespace lacuna::detail
