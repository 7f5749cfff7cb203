#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "lacuna/engine/backward.h"
#include "lacuna/engine/detail/node.h"

namespace lacuna::detail {

/// Whose gradients a walk is after.
struct Targets {
  enum class Kind {
    leaves,  ///< And the tensors that retain their gradient.
    listed,
    all,
  };

  Kind kind = Kind::leaves;
  TensorList list = {};
  /// Nodes before this order are not visited. Unless it is 0, another walk takes over there, and runs the hooks.
  std::uint64_t boundary = 0;
};

/// One backward pass. It visits nodes from the last recorded to the first, so a node's gradient is complete when its
/// turn comes. All its state is its own: walks on different threads share nothing but leaves.
class Walk {
 public:
  using Gradients = std::unordered_map<GradSlot*, Tensor, std::hash<GradSlot*>, std::equal_to<>,
                                       Recycling<std::pair<GradSlot* const, Tensor>>>;

  /// Checks every node before any runs.
  Walk(const Tensor& out, const GradOptions& options, const Targets& targets = {});

  /// Takes every step, and returns the gradients that reached the targets.
  Gradients run();

  bool is_done() const { return next_ == nodes_.size(); }
  /// Runs the next node's rule. `passed` gets what that gave to each input.
  void step(std::vector<Tensor>* passed = nullptr);
  /// What has reached a target so far.
  Tensor gradient_of(GradSlot* slot) const;

 private:
  void select_nodes(const GradSlot& root, const Targets& targets);
  bool is_target(const GradSlot& slot) const;
  bool is_needed(const GradSlot* slot) const;
  Tensor take_gradient(GradSlot& slot);
  std::vector<Tensor> apply_rule(Node& node);
  void pass_on(const Node& node, std::vector<Tensor> results);
  void finish();

  const bool retain_graph_, create_graph_, has_boundary_;
  const Targets::Kind kind_;
  std::unordered_set<const GradSlot*> listed_;
  /// The nodes between `out` and the targets, latest first; the set is kept only for listed targets.
  std::vector<Node*> nodes_;
  std::unordered_set<const Node*> leads_to_target_;
  std::size_t next_ = 0;
  /// Sums that may still grow, and those of the targets that are complete.
  Gradients growing_, complete_;
  /// Reused by every step, which spares its allocations.
  RuleContext context_;
};

}  // namespace lacuna::detail
