#include "lacuna/ops/sampling.h"

#include <bit>

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/select.h"
#include "lacuna/ops/sorting.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

/// For each value, the first place whose bound is above it, by bisection. The last bound is above them all.
Tensor first_above(const Tensor& bounds, const Tensor& values) {
  Tensor passed = zeros(values.shape(), {DType::i64, values.device()});
  const auto last = static_cast<double>(bounds.size(-1) - 1);
  for (auto step = std::bit_floor<std::uint64_t>(bounds.size(-1)); step > 0; step /= 2) {
    const Tensor further = passed + static_cast<double>(step);
    passed = where(gather(bounds, -1, clamp(further - 1, 0, last)) <= values, further, passed);
  }
  return passed;
}

}  // namespace

Tensor randperm(int64_t count, TensorOptions options) { return randperm(count, default_generator(), options); }

Tensor randperm(int64_t count, Generator& generator, TensorOptions options) {
  const OpScope scope("randperm");
  if (count > 0) require_whole_numbers(0, count - 1, 1, options.dtype);
  return to(argsort(randint(0, INT64_MAX, {count}, generator, {DType::i64, options.device})), options);
}

Tensor multinomial(const TensorArg& weights, int64_t count, MultinomialOptions options, Generator& generator) {
  const OpScope scope("multinomial", weights);
  require_float(weights, "weights");
  require(weights.dim() > 0 && weights.size(-1) > 0, "weights must be [..., choices], not ", weights.shape());
  require(count >= 0, "count must not be negative, but is ", count);
  const Tensor given = to(detach(weights), DType::f64);
  require(all(isfinite(given) & (given >= 0)).item<bool>(), "weights must be finite and not negative");
  const int64_t needed = options.replacement || count == 0 ? 1 : count;
  require(needed <= given.size(-1) && all(sum(given > 0, -1) >= static_cast<double>(needed)).item<bool>(),
          "each line of weights needs at least ", needed, " that are positive");
  if (options.replacement) {
    const Tensor bounds = cumsum(given / amax(given, -1, {.keepdim = true}), -1);
    const Tensor draws = rand(concatenated(leading(given.shape(), 1), count), generator, given.options());
    return first_above(bounds / slice(bounds, -1, -1, INT64_MAX), draws);
  }
  // The order of arrival, after exponential waits at these rates.
  const Tensor waits = -log1p(-rand(given.shape(), generator, given.options()));
  const Tensor is_possible = given > 0;
  return topk(where(is_possible, log(where(is_possible, given, 1)) - log(waits), -kInfinity<double>), count).indices;
}

}  // namespace lacuna
