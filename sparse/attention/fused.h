#pragma once

#include <vector>

#include "lacuna/engine/record.h"
#include "lacuna/ops/detail/dropout_mask.h"
#include "lacuna/sparse/attention.h"

namespace lacuna::detail {

/// One call of attention with checked arguments. It lays tensors out as the kernels need them, and runs those.
struct FusedAttention {
  /// The order of the tensors below.
  enum Input { kQuery, kKey, kValue, kBias, kEntryBias, kKeyBias, kInputCount };

  struct Forward {
    Tensor out, statistics;  ///< The second is undefined if there was nothing to do.
    double top_unit = 1;     ///< What the statistics' maxima must be multiplied by to be scores.
  };

  Forward forward(const std::vector<Tensor>& inputs) const;
  /// The context has saved the inputs, and then the output and the statistics.
  std::vector<Tensor> backward(const RuleContext& context) const;

  /// What the kernels compute, in simple ops. Second derivatives go this way.
  Tensor definition(const std::vector<Tensor>& inputs) const;

  Pattern pattern;
  AttentionKernel kernel;
  double scale;
  DropoutMask dropout;
};

/// The softmax's weights in the compute dtype, on the pattern expanded to the batch if it has leading dimensions.
CsrTensor attention_weights_of(const std::vector<Tensor>& inputs, const Pattern& given, double scale);

/// 1 / sqrt(D)
double default_scale(const Tensor& q);
/// Every pair. The last few are kept, and their plans with them.
Pattern full_pattern(std::int64_t rows, std::int64_t columns);
void check_bias(const Tensor& q, const Tensor& bias, const char* name, const Shape& shape);

}  // namespace lacuna::detail
