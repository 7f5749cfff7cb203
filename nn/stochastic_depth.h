#pragma once

#include <functional>

#include "lacuna/nn/module.h"

namespace lacuna::nn {

/// A residual connection whose branch, in training, runs on a random part of the batch alone (Huang and others, 2016).
class StochasticDepth : public Module {
 public:
  /// The share of the samples that skip the branch, on average. The branch is always given at least one.
  explicit StochasticDepth(double p);

  /// x + scaling * branch(x), for x [B, ...] and an optional scaling [D]. The samples that take the branch count for
  /// more, so that the expected result is that of eval().
  Tensor operator()(const TensorArg& x, const std::function<Tensor(const Tensor&)>& branch,
                    const Tensor& scaling = {}) const;

 private:
  double p_;
};

}  // namespace lacuna::nn
