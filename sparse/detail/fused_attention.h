#pragma once

#include <vector>

#include "lacuna/engine/record.h"
#include "lacuna/ops/detail/dropout_mask.h"
#include "lacuna/sparse/attention.h"

namespace lacuna::detail {

/// One call of attention with checked arguments. It lays tensors out as the kernels need them, and runs those.
struct FusedAttention {
  /// The order of the tensors below.
  enum Input { kQuery, kKey, kValue, kBias, kEntryBias, kInputCount };

  /// Returns the output and the rows' statistics.
  std::pair<Tensor, Tensor> forward(const std::vector<Tensor>& inputs) const;
  /// The context has saved the inputs, and then those two.
  std::vector<Tensor> backward(const RuleContext& context) const;

  Pattern pattern;
  AttentionKernel kernel;
  double scale;
  DropoutMask dropout;
};

}  // namespace lacuna::detail
