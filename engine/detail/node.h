#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "lacuna/engine/detail/annotation.h"
#include "lacuna/engine/record.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {

/// A tensor as it was when a node saved it.
struct Saved {
  TensorImpl tensor;  ///< Without storage if it was undefined.
  std::uint64_t version = 0;
  /// Which of the node's own outputs it is, if any. Holding that output's slot would make the node own itself.
  int output = -1;
};

/// What a node recorded under KeepValues holds, as constants.
struct KeptValues {
  std::vector<Tensor> inputs, outputs;
};

/// One recorded op. The tensors that it produced own it, and it owns the nodes of its inputs.
struct Node : std::enable_shared_from_this<Node> {
  Node(std::string_view op, SourceLocation called_at, GradientRule&& gradient_rule);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  /// Appends handles to what it saved.
  void read_saved(std::vector<Tensor>& tensors);
  /// Drops all that only a walk needs.
  void free();

  const std::string name;
  const SourceLocation location;
  /// Grows with time, so every node comes after those of its inputs.
  const std::uint64_t order;
  RecycledVector<std::shared_ptr<GradSlot>> inputs;  ///< Null where no gradient is required.
  RecycledVector<GradSlot> outputs;
  RecycledVector<Saved> saved;
  GradientRule rule;
  std::shared_ptr<const Annotation> annotation;
  std::unique_ptr<KeptValues> values;
  bool lists_outputs = false;
  bool freed = false;
};

/// Above the order of every node so far, and not above that of any to come.
std::uint64_t next_node_order();

/// The nodes that `root` depends on, latest first, leaving out those before `earliest`.
std::vector<Node*> nodes_behind(const GradSlot& root, std::uint64_t earliest = 0);

}  // namespace lacuna::detail
