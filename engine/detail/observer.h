#pragma once

#include <span>
#include <vector>

#include "lacuna/engine/detail/node.h"
#include "lacuna/engine/detail/thread_modes.h"

// The calls that show the tape to observers/, which defines them. An observer may take notes or throw, but decides
// nothing about what is recorded or computed.

namespace lacuna::detail {

/// Whether ops may be recorded or watched now. Those of a plain walk are neither.
inline bool are_ops_noticed() {
  return thread_modes().recording != Recording::off_in_a_walk || thread_modes().anomaly_scopes > 0;
}

/// Is shown each op that has called record(). The node is null if there was nothing to record.
void observe_op(std::span<Tensor> outs, TensorList inputs, Node* node);

/// Is shown each leaf before backward() adds to its grad().
void observe_leaf(const std::shared_ptr<GradSlot>& slot);

/// Calls the node's rule.
std::vector<Tensor> run_observed(const Node& node, const RuleContext& context);

}  // namespace lacuna::detail
