#pragma once

#include "lacuna/sparse/attention/call.h"
#include "lacuna/sparse/attention/problem.h"

namespace lacuna::detail {

/// The route within the call's family of kernels. It follows from sizes and structure, never from a timing.
Route choose_route(const AttentionProblem& problem, const AttentionCall& call, Device device);

/// The same, unless deterministic mode has begun since the forward pass.
Route route_for_backward(Route route, Device device);

/// The pattern for a route that packs heads: so many copies of a matrix, one below the other.
const Pattern& repeated_rows(const Pattern& pattern, std::int64_t copies);

}  // namespace lacuna::detail
