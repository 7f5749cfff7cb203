#include "lacuna/nn/sampling.h"

#include <algorithm>
#include <cmath>

#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/detail/losses.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/ops/sorting.h"

namespace lacuna::nn {

using namespace detail;

Tensor sample_tokens(const TensorArg& logits, SamplingOptions options, Generator& generator) {
  constexpr const char* kName = "sample_tokens";
  const OpScope scope(kName, logits);
  require_float(logits, "logits");
  require(logits.dim() > 0 && logits.size(-1) > 0, "logits must be [..., vocabulary], not ", logits.shape());
  require(options.temperature >= 0 && std::isfinite(options.temperature),
          "temperature must be finite and not negative, but is ", options.temperature);
  require(options.top_k >= 0, "top_k must not be negative, but is ", options.top_k);
  require(options.top_p > 0 && options.top_p <= 1, "top_p must be above 0 and at most 1, not ", options.top_p);

  const auto on_the_way = allow_anomalies();
  const Tensor given = detach(logits), best = to(amax(given, -1, {.keepdim = true}), DType::f64);
  require_probabilities(where(isfinite(best), zeros_like(best), kInfinity<double>), kName,
                        "a line of logits holds NaN, or its largest is not finite: its probabilities");
  if (options.temperature == 0) return argmax(given, -1);

  const int64_t vocabulary = given.size(-1);
  const TopK kept = options.top_k > 0 && options.top_k < vocabulary ? topk(given, options.top_k)
                    : options.top_p < 1                             ? sort(given, {.descending = true})
                                                                    : TopK{given};
  // The tokens' weights lie end to end, and a uniform draw points at one. Float64 keeps the rare ones' shares.
  const Tensor weights = fuse_over(kept.values, [&] {
    return exp((to(kept.values, DType::f64) - best) / std::max(options.temperature, 0x1p-1000));
  });
  const Tensor ends = cumsum(weights, -1);
  Tensor total = slice(ends, -1, -1, ends.size(-1));
  if (options.top_p < 1) total = amin(where(ends >= options.top_p * total, ends, total), -1, {.keepdim = true});
  const Tensor places = sum(ends <= total * rand(total.shape(), generator, total.options()), -1);
  return kept.indices.defined() ? clone(squeeze(gather(kept.indices, -1, unsqueeze(places, -1)), -1)) : places;
}

}  // namespace lacuna::nn
