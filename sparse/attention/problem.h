#pragma once

#include <cstdint>

#include "lacuna/ops/detail/dropout_mask.h"
#include "lacuna/sparse/pattern/batch_indexer.h"
#include "lacuna/sparse/plan/row_plan.h"
#include "lacuna/sparse/plan/tile_plan.h"

// What every attention kernel is given. With x = scale * q.k + bias, p = softmax(x), w = dropout(p) and out = w v:
//   delta = out_grad . out          x_grad = p * (dropout(out_grad . v) - delta)
//   v_grad = w^T out_grad           q_grad = scale * x_grad k           k_grad = scale * x_grad^T q

namespace lacuna::detail {

/// One query head of one sample.
struct Head {
  std::int64_t flat;  ///< batch * H + query
  std::int64_t batch, query, key;
};

/// An array [B, heads, rows, width] whose rows are contiguous. On a GPU they are aligned to 8 elements.
struct Heads {
  void* data = nullptr;
  std::int64_t batch_stride = 0, head_stride = 0, row_stride = 0;
  std::int64_t batch = 0, heads = 0, rows = 0, width = 0;
  bool by_key_head = false;

  LACUNA_HOST_DEVICE std::int64_t own(const Head& head) const { return by_key_head ? head.key : head.query; }

  template <class T>
  LACUNA_HOST_DEVICE T* row(const Head& head, std::int64_t index = 0) const {
    return static_cast<T*>(data) + head.batch * batch_stride + own(head) * head_stride + index * row_stride;
  }
};

/// An entry bias counts as one row, with a column for each entry.
struct Bias {
  const void* data = nullptr;
  void* grad = nullptr;  ///< In the compute dtype, laid out as the data, and zero at first. Null if not wanted.
  DType dtype = DType::f32;
  BatchIndexer matrix;
  std::int64_t matrix_stride = 0, row_stride = 0, column_stride = 0;

  /// Heads that run together add to different copies of the gradient, a stretch to each: on the CPU, and on a GPU that
  /// must be repeatable.
  std::int64_t copies = 1, stretch = 1, copy_stride = 0;

  LACUNA_HOST_DEVICE std::int64_t start(const Head& head) const { return matrix(head.flat) * matrix_stride; }
  LACUNA_HOST_DEVICE std::int64_t copy_of(const Head& head) const {
    return copies == 1 ? 0 : head.flat / stretch % copies;
  }
  template <class Real>
  LACUNA_HOST_DEVICE Real* grad_of(const Head& head) const {
    return grad == nullptr ? nullptr : static_cast<Real*>(grad) + copy_of(head) * copy_stride + start(head);
  }
  LACUNA_HOST_DEVICE bool is_learned_by_key() const { return grad != nullptr && row_stride == 0; }
};

/// The widest heads that Hopper's kernels for a shared bias take.
inline constexpr int kWidestSharing = 32;

struct AttentionProblem {
  Heads q, k, v, out;
  /// For backward. The gradients of k and v have a head for each query head, and fill their memory densely.
  Heads out_grad, q_grad, k_grad, v_grad;
  /// [B * H, M, 2] in the compute dtype: each row's maximum, and 1 / its sum (0 if it is empty). Without extras, a
  /// GPU's tile kernels take the maximum before the scale.
  void* statistics = nullptr;
  std::int64_t head_count = 0;  ///< B * H
  DType dtype = DType::f32;
  double scale = 1;
  BatchIndexer pattern_matrix;
  Bias bias, entry_bias;
  Bias key_bias;  ///< A second bias, which all the queries of a head share.
  DropoutMask dropout;
  /// If the problem suits the kernels for a shared bias, bias.matrix.repeat(); otherwise 0.
  std::int64_t sharing = 0;
  /// The most that a GPU may run together while it finds the biases' gradients.
  std::int64_t heads_at_once = INT64_MAX;
  /// On the CPU, each stretch of so many heads may add to the same gradients.
  std::int64_t heads_in_turn = 1;

  LACUNA_HOST_DEVICE Head head(std::int64_t flat) const {
    const std::int64_t batch = flat / q.heads, query = flat - batch * q.heads;
    return {flat, batch, query, k.heads == q.heads ? query : query / (q.heads / k.heads)};
  }

  LACUNA_HOST_DEVICE bool queries_share_a_gradient() const {
    return bias.is_learned_by_key() || key_bias.is_learned_by_key();
  }

  bool has_extras() const {
    return bias.data != nullptr || entry_bias.data != nullptr || key_bias.data != nullptr || dropout.drops_any() ||
           !(static_cast<float>(scale) >= std::numeric_limits<float>::min());
  }
};

/// The pattern has entries, and no size is 0. Widths are multiples of 16 on the CPU and of 8 on a GPU.
struct RowAttentionKernels {
  void (*forward)(const AttentionProblem& problem, const RowLists& rows);
  void (*backward)(const AttentionProblem& problem, const RowLists& rows, const RowLists& columns);

  static const RowAttentionKernels cpu, cuda;
};

struct TileAttentionKernels {
  void (*forward)(const AttentionProblem& problem, const TilePlan& plan, int tile);
  void (*backward)(const AttentionProblem& problem, const TilePlan& plan, int tile);

  static const TileAttentionKernels cpu, cuda;
};

}  // namespace lacuna::detail
