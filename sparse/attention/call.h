#pragma once

#include <memory>
#include <span>
#include <vector>

#include "lacuna/ops/detail/dropout_mask.h"
#include "lacuna/sparse/attention.h"
#include "lacuna/sparse/attention/score/score.h"
#include "lacuna/sparse/pattern/selection_impl.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {

/// The tensors of one call, or their gradients. Those that it lacks are undefined.
struct AttentionInputs : ScoreTables<Tensor, Tensor> {
  AttentionInputs() = default;
  AttentionInputs(const Tensor& queries, const Tensor& keys, const Tensor& values, const AttentionOptions& options);

  // The tape knows them as a list.
  explicit AttentionInputs(std::span<const Tensor> list);
  std::vector<Tensor> listed() const;

  Tensor q, k, v;
  std::vector<Tensor> captured;  ///< What the product function reads, and then what the score function does.
};

class TracedFunction;

/// The rest of a call whose arguments have been checked. It holds no Tensor that a user can reach, so a gradient rule
/// may capture it.
struct AttentionCall {
  const Pattern& pattern() const { return *pairs.pattern(); }
  /// Null for a pattern.
  const SelectionImpl* selection() const { return pairs.selection() == nullptr ? nullptr : &pairs.selection()->impl(); }
  /// For a selection, this waits for the GPU.
  Pattern pattern_for(const Tensor& q, const Tensor& k) const;

  AttentionStructure pairs;  ///< A pattern or a selection.
  AttentionKernel kernel;    ///< As the user gave it.
  ScoreNumbers numbers;
  DropoutMask dropout;
  bool is_forward_only = false;  ///< No gradient will be wanted, so nothing is planned for backward.
  bool allows_tf32 = allow_tf32();
  std::shared_ptr<TracedFunction> product = nullptr, score = nullptr;
};

/// H, which is 1 where q has no such dimension.
inline int64_t heads_of(const Tensor& q) { return q.dim() > 2 ? q.size(-3) : 1; }
/// 1 / sqrt(D)
double default_scale(const Tensor& q);
/// Every pair. The last few are kept, and their plans with them.
Pattern full_pattern(int64_t rows, int64_t columns);
/// The last `own_dims` of the shape are the pairs'. As a pattern does, a table has all of the others or none of them.
void check_table_shape(const Tensor& table, const char* name, const Shape& shape, int own_dims = 2);
void check_bias(const Tensor& q, const Tensor& bias, const char* name, const Shape& shape, int own_dims = 2);

}  // namespace lacuna::detail
