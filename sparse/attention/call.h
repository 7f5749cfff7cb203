#pragma once

#include <array>
#include <span>
#include <vector>

#include "lacuna/ops/detail/dropout_mask.h"
#include "lacuna/sparse/attention.h"
#include "lacuna/sparse/attention/route.h"
#include "lacuna/sparse/attention/score.h"

namespace lacuna::detail {

/// The tensors of one call, or their gradients. Those that it lacks are undefined.
struct AttentionInputs : ScoreTables<Tensor, Tensor> {
  static constexpr int kCount = 3 + kByPair.size() + kByHead.size();

  AttentionInputs() = default;
  AttentionInputs(const Tensor& queries, const Tensor& keys, const Tensor& values, const AttentionOptions& options);

  // The tape knows them as a list.
  explicit AttentionInputs(std::span<const Tensor> list);
  std::vector<Tensor> listed() const;

  Tensor q, k, v;
};

/// The rest of a call whose arguments have been checked. It holds no Tensor, so a gradient rule may capture it.
struct AttentionCall {
  Pattern pattern;
  AttentionKernel kernel;
  ScoreNumbers numbers;
  DropoutMask dropout;
  bool is_forward_only = false;
};

/// 1 / sqrt(D)
double default_scale(const Tensor& q);
/// Every pair. The last few are kept, and their plans with them.
Pattern full_pattern(std::int64_t rows, std::int64_t columns);
void check_bias(const Tensor& q, const Tensor& bias, const char* name, const Shape& shape);

}  // namespace lacuna::detail
