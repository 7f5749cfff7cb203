#pragma once

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "lacuna/engine/backward.h"
#include "lacuna/engine/detail/node.h"

namespace lacuna::detail {

/// One backward pass. It visits nodes from the last recorded to the first, so a node's gradient is complete when its
/// turn comes. All its state is its own: walks on different threads share nothing but leaves.
class Walk {
 public:
  using Gradients = std::unordered_map<GradSlot*, Tensor>;

  /// Checks every node before any runs. Null targets stand for all leaves and tensors that retain their gradient.
  Walk(const Tensor& out, const GradOptions& options, const std::vector<Tensor>* targets);

  /// Returns the gradients that reached the targets.
  Gradients run();

 private:
  bool is_target(const GradSlot& slot) const;
  bool is_needed(const GradSlot* slot) const;
  void visit(Node& node);
  Tensor take_gradient(GradSlot& slot);
  std::vector<Tensor> apply_rule(Node& node, std::vector<Tensor> grads) const;

  bool retain_graph_;
  bool create_graph_;
  bool to_all_leaves_;
  std::unordered_set<const GradSlot*> targets_;
  /// The nodes between `out` and the targets; the set is kept only when there are explicit targets.
  std::vector<Node*> nodes_;
  std::unordered_set<const Node*> leads_to_target_;
  Gradients gradients_;
};

/// a + b, where an undefined tensor is zero. It reuses the memory of one that nothing else holds.
Tensor accumulate(Tensor a, Tensor b);

}  // namespace lacuna::detail
