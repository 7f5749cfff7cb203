#pragma once

#include "lacuna/sparse/attention/call.h"
#include "lacuna/sparse/attention/route/route.h"

// Runs the kernels of one call. The tape does not see these.

namespace lacuna::detail {

struct Attended {
  Tensor out;
  Tensor statistics;  ///< [B * H, M, 2], as Statistics describes them. Undefined if the pattern or the batch is empty.
  Route route;
};

/// On the route that is given, or else on the best.
Attended attend(const AttentionCall& call, const AttentionInputs& inputs, std::optional<Route> given = {});

/// [..., H, M]: the log of each row's sum of exponentials.
Tensor log_sums(const AttentionCall& call, const AttentionInputs& inputs, const Attended& attended);

/// The gradients of q, k, v, and the tables that `wanted` has. That of `lse` may be undefined.
AttentionInputs attention_gradients(const AttentionCall& call, const AttentionInputs& inputs, const Attended& attended,
                                    const AttentionResult& upstream, const AttentionInputs& wanted);

}  // namespace lacuna::detail
