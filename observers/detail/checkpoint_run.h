#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "lacuna/engine/detail/node.h"

// A checkpoint's function is recorded like any other code, so its gradients and hooks are those of the plain call.
// Afterwards its nodes drop the memory that they saved, and keep a Recipe for making it again.

namespace lacuna::detail {

struct RandomStream;

/// One call of a checkpoint's function, and a list of all that its nodes saved. Two calls that do the same have lists
/// that match place by place.
class CheckpointRun {
 public:
  using Function = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

  struct Place {
    /// Null if a walk inside the function has freed the node.
    Saved* saved() const { return node->freed ? nullptr : &node->saved[index]; }

    std::shared_ptr<Node> node;
    std::size_t index;
    bool is_scratch;  ///< Neither an input nor an output of its op, so it may have elements that were never written.
  };

  CheckpointRun(const Function& function, const std::vector<Tensor>& inputs, std::vector<RandomStream>& random_log,
                SourceLocation location);

  /// Is shown each op of the function, and shows it to the checkpoints round this one.
  void note(std::span<const Tensor> op_outs, TensorList inputs, Node* node);

  std::vector<Tensor> outs;
  std::vector<Place> places;
  /// A hash of the ops' names, the layouts of what they saved, and the numbers of draws and outputs.
  uint64_t outline = 0;

 private:
  const std::shared_ptr<const SourceLocation> location_;
  CheckpointRun* const outer_;
};

}  // namespace lacuna::detail
