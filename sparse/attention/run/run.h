#pragma once

#include "lacuna/sparse/attention/call.h"
#include "lacuna/sparse/attention/kernels/problem.h"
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

// Kernels find a row's delta from its output. In 16 bits that was rounded, so the gradients of the row's scores do not
// quite add up to 0. Most inputs hardly notice. But ALiBi's slopes multiply the rest by the distances, and a bias by
// key, such as a running sum of gates, adds it up over all the rows.

/// Whether the gradient of one of those is wanted.
bool needs_exact_deltas(const AttentionCall& call, const AttentionInputs& inputs, const AttentionInputs& wanted);

/// Changes to a route on which a GPU's tiles add up each delta for themselves, if the problem's can be turned into one.
/// It never leaves computed_terms, which finds no gradient for ALiBi's slopes.
void sum_deltas_if_possible(AttentionProblem& problem, const AttentionCall& call, Device device);

/// For the other routes. It attends again in float32, and adds the deltas' errors to `lse_grad`, which kernels subtract
/// from them.
Tensor with_rounding_of_deltas(const Tensor& lse_grad, const AttentionCall& call, const AttentionInputs& inputs,
                               const Tensor& out, const Tensor& out_grad);

}  // namespace lacuna::detail
