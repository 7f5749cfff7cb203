#pragma once

#include <optional>
#include <vector>

#include "lacuna/sparse/attention/route.h"
#include "lacuna/tensor/detail/override.h"

namespace lacuna::detail {

/// For tests and benchmarks. While one lives, it sees the routes that this thread's calls take, and may force one.
class RouteControl {
 public:
  explicit RouteControl(std::optional<Route> route = {}) : forced(route) {}

  static RouteControl*& current() {
    thread_local RouteControl* innermost = nullptr;
    return innermost;
  }

  /// It replaces any AttentionKernel that a call names. One that cannot run is an Error.
  std::optional<Route> forced;
  // Of the last call.
  Route taken;
  std::vector<Route> possible;  ///< One of each kind, in all the families. It is not filled while a route is forced.

 private:
  Override<RouteControl*> scope_{current(), this};
};

}  // namespace lacuna::detail
