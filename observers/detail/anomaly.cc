#include "lacuna/observers/detail/anomaly.h"

#include <algorithm>
#include <cmath>

#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

enum class Health { finite, infinite, not_a_number };

Health health_of(double value) {
  if (std::isnan(value)) return Health::not_a_number;
  return std::isinf(value) ? Health::infinite : Health::finite;
}

std::vector<double> floats_of(const Tensor& x) {
  return x.defined() && is_floating_point(x.dtype()) ? x.to_vector<double>() : std::vector<double>();
}

}  // namespace

void refuse_new_anomaly(std::string_view what, std::span<const Tensor> results, std::span<const Tensor> sources) {
  Health inherited = Health::finite;
  for (const Tensor& source : sources) {
    for (const double value : floats_of(source)) inherited = std::max(inherited, health_of(value));
  }
  for (const Tensor& result : results) {
    const std::vector<double> values = floats_of(result);
    const auto found = std::ranges::find_if(values, [&](double value) { return health_of(value) > inherited; });
    if (found == values.end()) continue;
    fail(what, " has ", std::isnan(*found) ? "a NaN" : "an infinity", " at element ",
         coordinates(found - values.begin(), result.shape()), " of shape ", result.shape());
  }
}

}  // namespace lacuna::detail
