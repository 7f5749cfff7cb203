#include "lacuna/nn/stochastic_depth.h"

#include <algorithm>
#include <cmath>

#include "lacuna/ops/index.h"
#include "lacuna/ops/slices.h"
#include "lacuna/tensor/create.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/random.h"

namespace lacuna::nn {

using namespace detail;

StochasticDepth::StochasticDepth(double p) : p_(p) {
  const OpScope scope("StochasticDepth");
  require_probability(p, "p");
}

Tensor StochasticDepth::operator()(const TensorArg& x, const std::function<Tensor(const Tensor&)>& branch,
                                   const Tensor& scaling) const {
  // There is no OpScope here, so that the branch's ops keep their own names and lines.
  require(x.defined() && x.dim() > 0 && branch != nullptr,
          "StochasticDepth: it needs an input [B, ...] and a branch (at ", x.location(), ")");
  const std::int64_t batch = x.size(0),
                     kept = std::max<std::int64_t>(1, std::llround((1 - p_) * static_cast<double>(batch)));
  if (!is_training() || kept >= batch)
    return scaled_index_add(x, arange(batch, {DType::i64, x.device()}), branch(x), {scaling});
  const Tensor index = topk(rand({batch}, {DType::f64, x.device()}), kept).indices;
  return scaled_index_add(x, index, branch(index_select(x, 0, index)),
                          {scaling, static_cast<double>(batch) / static_cast<double>(kept)});
}

}  // namespace lacuna::nn
