#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/dtype.h"

// Arrays are contiguous and in a compute dtype, or i64. A task is one query of one head.

namespace lacuna::detail {

/// Three products of weights [B, N, F, C, H], queries [B, N, F, H, D] and listed keys of a table [B, M, H, D].
/// Each finds one from the other two, and they are each other's gradients.
struct ListedProduct {
  enum class Result { weights, queries, table };

  Result result;
  const char* op;
  DType dtype;
  void *weights, *queries, *table;  ///< A table that is the result starts as zeros.
  const int64_t* index;
  bool siblings_share_index;
  int64_t batch, query_count, siblings, candidates, heads, width, keys;  ///< query_count is N * F.
};

namespace cuda {
/// The fast way, for float32 rows that one load of each lane covers. It returns false, having done nothing, for others.
bool multiply_listed_in_packs(const ListedProduct& product);
}  // namespace cuda

struct Grid2d {
  int64_t rows, columns;
};

/// One level of QuadTree attention. Arrays by query are [B, queries, H, ...], and those by key [B, keys, H, ...].
struct QuadTreeProblem {
  DType dtype;
  int64_t batch, heads, width, value_width;
  Grid2d query_grid, key_grid;
  int64_t candidates;  ///< Every key, or four for each that the parent kept.
  int64_t kept;
  bool splits_weight;  ///< Variant A.
  double scale;
  const void *q, *k, *v;
  /// By parent query; null at the coarsest level. A token is the number, at this level, of a kept key's first child.
  const int64_t* parent_tokens;
  const void* parent_weights;
  const void* bias;  ///< [H, bias_grid], or null.
  Grid2d bias_grid;

  // Forward writes these. `probabilities` is the softmax, with the sign set where variant A passes the weight on.
  void *message, *weights, *probabilities;
  int64_t *tokens, *slots;

  // Backward. k_grad, v_grad and bias_grad [B, H, bias_grid] start as zeros. parent_weights_grad is by query.
  const void *message_grad, *weights_grad;
  void *score_grads, *q_grad, *k_grad, *v_grad, *bias_grad, *parent_weights_grad;
};

struct QuadTreeKernels {
  void (*multiply)(const ListedProduct& product);
  void (*forward)(const QuadTreeProblem& problem);
  void (*backward)(const QuadTreeProblem& problem);

  static const QuadTreeKernels cpu, cuda;
};

}  // namespace lacuna::detail
