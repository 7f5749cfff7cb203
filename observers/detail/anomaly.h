#pragma once

#include <span>
#include <string_view>

#include "lacuna/engine/detail/thread_modes.h"
#include "lacuna/tensor/detail/override.h"

namespace lacuna::detail {

/// Turns the checks off while the result lives, if `allowed`: an infinity that the caller asked for is no anomaly.
inline Override<int> allow_anomalies(bool allowed = true) {
  int& scopes = thread_modes().anomaly_scopes;
  return {scopes, allowed ? 0 : scopes};
}

/// Throws if a result has a NaN and no source has one, or an infinity and every source is finite.
void refuse_new_anomaly(std::string_view what, std::span<const Tensor> results, std::span<const Tensor> sources);

}  // namespace lacuna::detail
