#pragma once

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// What an indexer makes of tokens: queries [B, heads, M, d], keys [B, 1, M, d], and weights [B, M, heads] in the
/// compute dtype. A pair's score is the sum over the heads of weight * relu(query.key).
struct IndexerHeads {
  Tensor queries, keys, weights;
};

/// [B, M], as IndexerLossProblem defines them, for q [B, H, M, D], k [B, Hk, M, D] and lists [B, M, K]. No gradient
/// reaches q or k.
Tensor indexer_losses(const IndexerHeads& indexer, const Tensor& q, const Tensor& k, const Tensor& lists);

}  // namespace lacuna::detail
