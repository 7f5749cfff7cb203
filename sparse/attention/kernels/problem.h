#pragma once

#include <cstdint>

#include "lacuna/ops/detail/dropout_mask.h"
#include "lacuna/sparse/attention/kernels/statistics.h"
#include "lacuna/sparse/attention/route/route.h"
#include "lacuna/sparse/pattern/entries.h"
#include "lacuna/sparse/plan/row_lists.h"
#include "lacuna/sparse/plan/slot_order.h"
#include "lacuna/sparse/plan/tile_lists.h"

// What every attention kernel is given. With p = softmax(score(q k^T)), w = dropout(p) and out = w v:
//   delta = out_grad . out - lse_grad    x = the products' gradient, from score.h
//   v_grad = w^T out_grad                q_grad = scale * x k         k_grad = scale * x^T q

namespace lacuna::detail {

/// Unlikely to lie in memory by chance, so a GPU need not clear an alarm first. A false one costs only time.
inline constexpr uint64_t kAlarm = 0x9e37'79b9'0000'0000;

struct AttentionProblem {
  LACUNA_HOST_DEVICE Head head(int64_t flat) const { return head(flat, flat / q.heads); }
  LACUNA_HOST_DEVICE Head head(int64_t flat, int64_t batch) const {
    const int64_t query = flat - batch * q.heads;
    return {flat, batch, query, k.heads == q.heads ? query : query / (q.heads / k.heads)};
  }

  template <class Real>
  LACUNA_HOST_DEVICE Statistics<Real>* statistics_of(const Head& head) const {
    return static_cast<Statistics<Real>*>(statistics) + head.flat * q.rows;
  }

  /// Where q has that query, or -1 if it is past the end or its slot is empty.
  LACUNA_HOST_DEVICE int row_of(int64_t query) const { return queries.row(query, q.rows); }
  /// Where the arrays of [B * H, M] have such a row.
  LACUNA_HOST_DEVICE int64_t place_of(const Head& head, int64_t row) const {
    return head.flat * (queries.is_in_place ? queries.token_count : q.rows) + row;
  }

  /// `query` counts through all the heads.
  template <class Real>
  LACUNA_HOST_DEVICE Real delta_of(int64_t query, Real out_grad_dot_out) const {
    return lse_grad == nullptr ? out_grad_dot_out : out_grad_dot_out - static_cast<const Real*>(lse_grad)[query];
  }

  LACUNA_HOST_DEVICE bool queries_share_a_gradient() const {
    return rule.bias.is_learned_by_key() || rule.key_bias.is_learned_by_key();
  }

  /// That of the arrays that are read. Those that are written have `dtype`.
  DType input_dtype() const { return route.bf16_tiles ? DType::bf16 : dtype; }

  Heads q, k, v, out;
  /// For backward. The gradients of k and v have a head for each route.folds query heads, and fill their memory
  /// densely.
  Heads out_grad, q_grad, k_grad, v_grad;
  // These are [B * H, M], in the compute dtype.
  void* statistics = nullptr;
  const void* lse_grad = nullptr;  ///< Null for zeros.
  void* deltas = nullptr;          ///< Backward writes them. Null will do, but for the CPU's rows and to continue.
  /// Tile kernels set it to kAlarm if a result is not finite: see repair.h. It is null if nothing is hidden.
  uint64_t* alarm = nullptr;

  /// On a reordered route, everything above counts its rows in slots.
  SlotOrder queries, keys;
  /// In place, the results already hold those of the pattern's earlier grids, and this one's join them.
  /// The first of those has left the deltas.
  bool continues = false;

  int64_t head_count = 0;  ///< B * H
  DType dtype = DType::f32;
  BatchIndexer pattern_matrix;
  BatchIndexer masked_matrix;  ///< Tells apart the heads that differ in their pattern or in their mask.
  ScoreRule rule;
  DropoutMask dropout;
  Route route;
  bool rounds_to_tf32 = false;  ///< A GPU's tiles take one product in float32, where they would take three.
  bool sums_deltas = false;     ///< In backward: see run.h.
  /// The most that a GPU may run together while it finds the biases' gradients.
  int64_t heads_at_once = INT64_MAX;
  /// On the CPU, each stretch of so many heads may add to the same gradients.
  int64_t heads_in_turn = 1;

  static constexpr int kLinkedWords = 320;
#ifdef LACUNA_LINKED
  /// The numbers and addresses that a linked kernel's functions need. Other kernels are spared so large a parameter.
  uint64_t words[kLinkedWords];
#endif
};

/// Whether the computed variant has registers for dropout beside a term.
constexpr bool computes_with_dropout(Terms term, int64_t width) {
  return term == Terms::none || (term != Terms::cap && width <= 64);
}

/// Results for disjoint sets of a row's keys, each with a softmax of its own. Without statistics, they are added up.
struct Parts {
  const void* values;      ///< [..., width], contiguous.
  DType dtype;             ///< The problem's, or its compute dtype.
  const void* statistics;  ///< One for each row of the values.
  int64_t first_head, heads;
  /// If this is set, the values are [count, heads, M, width].
  int64_t count = 0;
  /// Otherwise they are [heads, pieces, width], for the long lines of these lists.
  RowLists lists = {};
};

// The pattern has entries, and no size is 0. Widths are multiples of 8, and of 16 in the CPU's kernels for wide heads.

struct RowAttentionKernels {
  void (*forward)(const AttentionProblem& problem, const RowLists& rows);
  /// One pass needs no columns.
  void (*backward)(const AttentionProblem& problem, const RowLists& rows, const RowLists& columns);

  static const RowAttentionKernels cpu, cuda, narrow_on_cpu;
};

struct TileAttentionKernels {
  /// With split keys, the problem's output and statistics are those of the first of as many parts.
  void (*forward)(const AttentionProblem& problem, const TilePlan& plan);
  void (*backward)(const AttentionProblem& problem, const TilePlan& plan);
  /// Whether the one-pass kernel has been tested with the compiler that built it.
  bool is_compiler_tried = true;

  static const TileAttentionKernels cpu, cuda;
};

struct MergeKernels {
  /// Writes `out`, and the problem's statistics if the parts have any.
  void (*merge)(const AttentionProblem& problem, const Parts& parts, const Heads& out);

  static const MergeKernels cpu, cuda;
};

struct EntryDropoutKernels {
  /// Writes the mask's factor for each entry of each member of a batch, to [batch, nnz] in a compute dtype.
  void (*find_factors)(const RawArray& out, const Entries& entries, const DropoutMask& mask);

  static const EntryDropoutKernels cpu, cuda;
};

// The CPU computes in float32. When a call reads few of its 16-bit keys and values, as a step of decoding may, the row
// kernel widens those as it meets them, and nothing copies the rest.

/// How the rows that a problem's k and v point at are stored. The problem has their padded widths.
struct StoredKeys {
  DType dtype;
  int64_t widths[2], steps[2];
};

void attend_to_stored_keys(const AttentionProblem& problem, const RowLists& rows, const StoredKeys& stored);

}  // namespace lacuna::detail
