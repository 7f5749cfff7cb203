#pragma once

#include "lacuna/sparse/attention.h"

namespace lacuna {

/// Both are optional, may be learned, and broadcast without being expanded. They are added to the scaled scores, and
/// have q's dtype or are float32 beside 16-bit inputs.
struct EvoformerBiases {
  /// [B, N, 1, 1, L]: one value for each key. A boolean one is no bias, but leaves out the keys where it is false.
  Tensor mask = {};
  Tensor pair = {};  ///< [B, 1, H, L, L]: shared by the N rows.
};

/// The attention of AlphaFold's Evoformer, as one node. q, k and v are [B, N, L, H, D], and attention runs along L for
/// each (b, n, h), with a scale of 1 / sqrt(D). The keys may have another L, and v another D.
Tensor evoformer_attention(const TensorArg& q, const Tensor& k, const Tensor& v, const EvoformerBiases& biases = {});

}  // namespace lacuna
