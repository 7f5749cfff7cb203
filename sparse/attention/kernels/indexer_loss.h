#pragma once

#include "lacuna/sparse/attention/kernels/heads.h"
#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/dtype.h"

namespace lacuna::detail {

/// For each token, KL(target || softmax(scores)) over the keys in its list. The target is the mean over the heads of
/// softmax(scale * q.k), and a score is the sum over the indexer's heads of weight * relu(index_q.index_k).
/// Arrays that are not Heads are contiguous, and in the compute dtype.
struct IndexerLossProblem {
  DType dtype;
  Heads q, k, index_q, index_k;
  const void* weights;   ///< [B, M, the indexer's heads]
  const int64_t* lists;  ///< [B, M, listed], without repeats. -1 is padding.
  int64_t listed;
  double scale;
  void* slopes;  ///< Like the lists: the gradient of a token's loss for each score.

  // Forward. The scores are scratch, like the lists.
  void *losses = nullptr, *scores = nullptr;

  // Backward, which needs no q and no k.
  const void* upstream = nullptr;  ///< [B, M]
  /// [B, M, heads, padded width]: the keys' sum, each times its score's gradient if the relu lets it pass.
  void* passed_keys = nullptr;
  void* key_grads = nullptr;  ///< [copies, B, M, padded width], zero at first. Each of the CPU's threads has a copy.
  int copies = 1;
};

struct IndexerLossKernels {
  void (*forward)(const IndexerLossProblem& problem);
  void (*backward)(const IndexerLossProblem& problem);

  static constexpr int kWidestOnAGpu = 128;  ///< Of the indexer's heads, in backward.
  static const IndexerLossKernels cpu, cuda;
};

}  // namespace lacuna::detail
