#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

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

/// One recorded op. The tensors that it produced own it, and it owns the nodes of its inputs.
struct Node : std::enable_shared_from_this<Node> {
  Node() = default;
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  std::shared_ptr<GradSlot> output_slot(int index) { return {shared_from_this(), &outputs[index]}; }
  std::vector<Tensor> saved_tensors();

  std::string name;
  SourceLocation location;
  /// Grows with time, so every node comes after those of its inputs.
  std::uint64_t order = 0;
  std::vector<std::shared_ptr<GradSlot>> inputs;  ///< Null where no gradient is required.
  std::vector<GradSlot> outputs;
  std::vector<Saved> saved;
  GradientRule rule;
  bool lists_outputs = false;
  /// A walk has dropped `saved` and `rule`.
  bool freed = false;
};

/// The nodes that `root` depends on, in recording order, leaving out those before `earliest`.
std::vector<Node*> nodes_behind(const GradSlot& root, std::uint64_t earliest = 0);

}  // namespace lacuna::detail
