#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lacuna/engine/detail/annotation.h"
#include "lacuna/engine/detail/link.h"
#include "lacuna/engine/record.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {

/// How a checkpoint makes again the memory that its nodes have dropped.
struct Recipe {
  virtual ~Recipe() = default;
  /// `inputs` are what `arguments` saved.
  virtual std::vector<std::shared_ptr<Storage>> follow(std::vector<Tensor> inputs) const = 0;

  /// It is on no tape, and only saves the function's arguments, which lets an outer checkpoint drop them too.
  std::shared_ptr<Node> arguments;
};

/// A tensor as it was when a node saved it.
struct Saved {
  TensorImpl tensor;  ///< Without storage if it was undefined, or if a checkpoint has dropped that.
  uint64_t version = 0;
  /// Which of the node's own outputs it is, if any. Holding that output's slot would make the node own itself.
  int output = -1;
  /// How to make a dropped storage again, and which of the recipe's it is.
  std::shared_ptr<const Recipe> recipe = nullptr;
  std::size_t position = 0;
};

/// What a node recorded under KeepValues holds, as constants.
struct KeptValues {
  std::vector<Tensor> inputs, outputs;
};

/// Shared by the nodes of one call to fuse().
struct Region {
  explicit Region(SourceLocation called_at) : location(called_at) {}
  virtual ~Region() = default;
  /// Calls `steps`, in which a walk visits those nodes.
  virtual void run(const std::function<void()>& steps) = 0;

  const SourceLocation location;
};

/// One recorded op. The tensors that it produced own it, and it owns the nodes of its inputs.
struct Node : Link, std::enable_shared_from_this<Node> {
  Node(std::string_view op, SourceLocation called_at, GradientRule&& gradient_rule);

  Saved& save(const Tensor& x);
  /// A handle to what it saved. If a checkpoint has dropped that, it is undefined unless `recomputed` is given.
  Tensor read(const Saved& item, std::shared_ptr<Storage> recomputed = nullptr);
  /// Handles to all that it still holds.
  std::vector<Tensor> read_saved();
  /// Throws if it has been freed, or if what it saved has changed.
  void require_intact() const;
  /// Drops all that only a walk needs.
  void free();

  const std::string name;
  const SourceLocation location;
  /// Grows with time, so every node comes after those of its inputs.
  const uint64_t order;
  RecycledVector<std::shared_ptr<GradSlot>> inputs;  ///< Null where no gradient is required.
  RecycledVector<GradSlot> outputs;
  RecycledVector<Saved> saved;
  GradientRule rule;
  bool freed = false;
  std::shared_ptr<Region> region;

  // No walk depends on these.
  const uint64_t epoch = current_epoch;
  std::shared_ptr<const Annotation> annotation;
  std::unique_ptr<KeptValues> values;
  std::shared_ptr<const SourceLocation> checkpoint;  ///< Shared by the nodes of one outermost checkpoint.
};

/// No node that is recorded from now on has a lower order.
uint64_t next_node_order();

/// The nodes that `root` depends on, latest first, leaving out those before `earliest`.
std::vector<Node*> nodes_behind(const GradSlot& root, uint64_t earliest = 0);

}  // namespace lacuna::detail
