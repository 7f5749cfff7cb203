#include "lacuna/ops/sampling.h"

#include <cmath>

#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/detail/count_kernels.h"
#include "lacuna/ops/detail/random_kernels.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/ops/sorting.h"

namespace lacuna {

using namespace detail;

namespace {

/// The fewest positive weights in a line, or NaN if any weight is negative or not finite.
double fewest_choices(const Tensor& weights) {
  const DType exact = weights.size(-1) <= 1 << 24 ? DType::f32 : DType::f64;
  const auto counts = [&] { return sum(evaluate(Formula::can_be_drawn, {weights}, exact), -1); };
  return weights.numel() == 0 ? kInfinity<double> : amin(fuse_over(weights, counts)).item<double>();
}

}  // namespace

Tensor randperm(int64_t count, TensorOptions options) { return randperm(count, default_generator(), options); }

Tensor randperm(int64_t count, Generator& generator, TensorOptions options) {
  const OpScope scope("randperm");
  if (count > 0) require_whole_numbers(0, count - 1, 1, options.dtype);
  const Tensor order = empty({count}, {DType::i64, options.device});
  const RandomStream stream = RandomStream::draw(generator, options.device);
  if (count > 0) kernels<RandomKernels>(options.device).shuffle(order, stream);
  return packed(order, options);
}

Tensor multinomial(const TensorArg& weights, int64_t count, MultinomialOptions options, Generator& generator) {
  const OpScope scope("multinomial", weights);
  require_float(weights, "weights");
  require(weights.dim() > 0 && weights.size(-1) > 0, "weights must be [..., choices], not ", weights.shape());
  require(count >= 0, "count must not be negative, but is ", count);
  const Tensor given = detach(weights);
  const auto on_the_way = allow_anomalies();
  const double choices = fewest_choices(given);
  require(!std::isnan(choices), "weights must be finite and not negative");
  const int64_t needed = options.replacement || count == 0 ? 1 : count;
  require(needed <= given.size(-1) && choices >= static_cast<double>(needed), "each line of weights needs at least ",
          needed, " that are positive");
  // Float32's draws would be 0 too often, and then any choice could win.
  const Shape shape = options.replacement ? concatenated(leading(given.shape(), 1), count) : given.shape();
  const Tensor draws = rand(shape, generator, {DType::f64, given.device()});
  if (options.replacement) {
    // Only float64's own weights can overflow it.
    const Tensor terms =
        given.dtype() == DType::f64 ? given / amax(given, -1, {.keepdim = true}) : to(given, DType::f64);
    Tensor places = empty(shape, {DType::i64, given.device()});
    if (places.numel() > 0) kernels<CountKernels>(given.device()).find_shares(places, cumsum(terms, -1), draws);
    return places;
  }
  // The order of arrival, after exponential waits at these rates. No wait is 0 or infinite.
  const Tensor speeds = fuse_over(given, [&] {
    const Tensor rates = widened(given), shares = clamp(to(draws, rates.dtype()), 0x1p-60, 1 - 0x1p-24);
    return log(rates) - log(-log1p(-shares));
  });
  return count == 1 ? argmax(speeds, -1, {.keepdim = true}) : topk(speeds, count).indices;
}

}  // namespace lacuna
