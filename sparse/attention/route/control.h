#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lacuna/sparse/attention/route/route.h"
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
  /// By the name of each of the taken route's shortcuts, the best route that does without it.
  std::map<std::string, Route> next_best;
  std::vector<Route> possible;  ///< Each shortcut with each other. It is not filled while a route is forced.

 private:
  Override<RouteControl*> scope_{current(), this};
};

}  // namespace lacuna::detail
