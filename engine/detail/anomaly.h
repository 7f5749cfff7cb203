#pragma once

#include <span>
#include <string_view>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// How many DetectAnomaly scopes this thread is in.
int& anomaly_scopes();
inline bool is_detecting_anomalies() { return anomaly_scopes() > 0; }

/// Throws if a result has a NaN and no source has one, or an infinity and every source is finite.
void refuse_new_anomaly(std::string_view what, std::span<const Tensor> results, std::span<const Tensor> sources);

}  // namespace lacuna::detail
