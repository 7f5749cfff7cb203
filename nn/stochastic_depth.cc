#include "lacuna/nn/stochastic_depth.h"

#include <algorithm>
#include <cmath>

#include "lacuna/ops/compare.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/sorting.h"
#include "lacuna/ops/views.h"
#include "lacuna/ops/where.h"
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
  const int64_t batch = x.size(0);
  const auto everyone = [&] { return arange(batch, {DType::i64, x.device()}); };
  // The mean number of samples that take the branch. A whole number must not be missed by rounding.
  const double exact = (1 - p_) * static_cast<double>(batch),
               takers = std::abs(exact - std::round(exact)) < 1e-12 * exact ? std::round(exact) : exact;
  if (!is_training() || takers == static_cast<double>(batch))
    return scaled_index_add(x, everyone(), branch(x), {scaling});

  const auto chosen = std::max<int64_t>(1, std::llround(std::ceil(takers)));
  const Tensor draws = rand({batch + 1}, {DType::f64, x.device()});
  const Tensor ranking = topk(slice(draws, 0, 0, batch), chosen).indices, index = chosen < batch ? ranking : everyone();
  Tensor result = branch(chosen < batch ? index_select(x, 0, index) : Tensor(x));
  // The last one chosen counts only some of the time. A mask decides, so that shapes are fixed and no GPU is waited
  // for.
  if (const double spare = static_cast<double>(chosen) - takers;
      spare > 0 && result.defined() && result.dim() == x.dim()) {
    Tensor skips = eq(index, select(ranking, 0, -1)) & (select(draws, 0, batch) < spare);
    while (skips.dim() < x.dim()) skips = unsqueeze(skips, -1);
    result = masked_fill(result, skips, 0);
  }
  return scaled_index_add(x, index, result, {scaling, takers == 0 ? 0 : static_cast<double>(batch) / takers});
}

}  // namespace lacuna::nn
