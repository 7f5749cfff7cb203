#pragma once

#include "lacuna/sparse/attention/call.h"
#include "lacuna/sparse/attention/kernels/problem.h"

namespace lacuna::detail {

/// The route follows from sizes and structure, never from a timing. The problem needs no data yet.
Route choose_route(const AttentionCall& call, const AttentionInputs& inputs, const AttentionProblem& problem);

/// What users know a route as.
AttentionKernel family_of(const Route& route);

}  // namespace lacuna::detail
