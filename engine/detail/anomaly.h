#pragma once

#include <span>
#include <string_view>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

bool is_detecting_anomalies();

/// Throws if a result has a NaN and no source has one, or an infinity and every source is finite.
void refuse_new_anomaly(std::string_view what, std::span<const Tensor> results, std::span<const Tensor> sources);

}  // namespace lacuna::detail
