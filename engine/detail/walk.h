#pragma once

#include <map>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "lacuna/engine/backward.h"
#include "lacuna/engine/detail/gradient_sum.h"
#include "lacuna/engine/detail/node.h"
#include "lacuna/engine/detail/running_rule.h"
#include "lacuna/engine/detail/thread_modes.h"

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
};

/// One backward pass. It visits nodes from the last recorded to the first, so a node's gradient is complete when its
/// turn comes, and a leaf's after its last use. All its state is its own: walks on different threads share nothing but
/// leaves.
class Walk {
 public:
  /// Checks every node before any runs.
  Walk(const Tensor& out, const GradOptions& options, const Targets& targets = {});
  Walk(const Walk&) = delete;
  Walk& operator=(const Walk&) = delete;

  /// Runs the next node's rule. `passed` gets what that gave to each input.
  void step(std::vector<Tensor>* passed = nullptr);
  /// Takes every step that is left.
  void run();

  /// The targets that a gradient has reached, in the order in which they were completed.
  const std::vector<std::shared_ptr<GradSlot>>& reached() const { return reached_; }
  /// What has reached a target so far.
  const Tensor& gradient_of(const GradSlot* slot) const;

 private:
  /// A slot whose gradient is needed.
  struct Destination {
    const std::shared_ptr<GradSlot>* slot = nullptr;
    bool is_target = false;
    bool is_open_end = false;  ///< No node of this walk will take its gradient, and it is not yet complete.
    int parts = 0;
    GradientSum sum = {};
  };

  friend Tensor take_gradient_so_far(const RuleContext& context, int input);
  friend bool is_last_use(const RuleContext& context, const Tensor& saved);
  /// The walk whose rule has this context, unless someone watches what each rule is given and returns.
  static Walk* unwatched(const RuleContext& context);

  Tensor read_saved(Node& node, const Saved& saved);
  Tensor take_gradient(const GradSlot& slot);
  Tensor complete(Destination& destination);
  std::vector<Tensor> apply_rule(Node& node, std::span<Destination* const> inputs);

  const bool retain_graph_;
  const Recording recording_;
  const std::shared_ptr<GradSlot> root_;
  /// The nodes between the root and the targets, latest first.
  std::vector<Node*> nodes_;
  std::unordered_map<const GradSlot*, Destination, std::hash<const GradSlot*>, std::equal_to<>,
                     Recycling<std::pair<const GradSlot* const, Destination>>>
      destinations_;
  /// For each input of each node in turn; null if its gradient is not needed.
  std::vector<Destination*> edges_;
  std::size_t next_node_ = 0, next_edge_ = 0;
  std::vector<std::shared_ptr<GradSlot>> reached_;
  /// What checkpoints have made again, by the order of their first nodes.
  std::map<uint64_t, std::vector<std::shared_ptr<Storage>>> recomputed_;
  /// Reused by every step, which spares their allocations.
  RuleContext context_;
  std::span<Destination* const> inputs_;
  Lent lent_{"a gradient rule changed a tensor in place that others share; compute a new one instead"};
};

}  // namespace lacuna::detail
