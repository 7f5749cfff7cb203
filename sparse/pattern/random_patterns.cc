#include <algorithm>
#include <cmath>

#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/sparse/patterns.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/random_stream.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::patterns {

using namespace detail;
using std::int64_t;

Pattern random(int64_t rows, int64_t columns, double density, Generator& generator) {
  const OpScope scope("patterns::random");
  require_probability(density, "density");
  checked_pattern_shape({rows, columns});
  if (density == 1) return full(rows, columns);
  require_memory(Device::cpu(), static_cast<int64_t>(static_cast<double>(rows * columns) * density * (1 - density)),
                 sizeof(Run));
  const RandomStream stream = RandomStream::draw(generator);
  int64_t drawn = 0;
  return pattern_by_rows({rows, columns}, [&](RunRows& runs, int64_t /*row*/) {
    // The gaps between entries are geometric.
    for (int64_t column = 0; density > 0; ++column) {
      const double gap = std::log1p(-stream.uniform(drawn++)) / std::log1p(-density);
      if (gap >= static_cast<double>(columns - column)) break;
      runs.add(Run::of(column += static_cast<int64_t>(gap), 1));
    }
  });
}

Pattern random_weighted(const Tensor& weights, int64_t nnz, Generator& generator) {
  const OpScope scope("patterns::random_weighted");
  require_float(weights, "weights");
  checked_pattern_shape(weights.shape());
  const std::vector<double> values = weights.to_vector<double>();
  HostVector<std::pair<double, int64_t>> arrivals;
  for (int64_t at = 0; at < std::ssize(values); ++at) {
    require(values[at] >= 0 && std::isfinite(values[at]), "weights must be finite and not negative, but one is ",
            values[at]);
    if (values[at] > 0) arrivals.emplace_back(values[at], at);
  }
  require(nnz >= 0 && nnz <= std::ssize(arrivals), "cannot draw ", nnz, " of the ", arrivals.size(),
          " pairs that have weight");
  // Each pair arrives after an exponential wait whose rate is its weight, and the first to arrive are taken.
  const RandomStream stream = RandomStream::draw(generator);
  for (auto& [wait, at] : arrivals) wait = std::log(-std::log1p(-stream.uniform(at))) - std::log(wait);
  std::ranges::nth_element(arrivals, arrivals.begin() + nnz);
  const Tensor mask = zeros(weights.shape(), DType::boolean);
  bool* present = mask.data<bool>();
  for (int64_t i = 0; i < nnz; ++i) present[arrivals[i].second] = true;
  return to(Pattern::from_dense(mask), weights.device());
}

}  // namespace lacuna::patterns
