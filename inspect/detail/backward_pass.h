#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lacuna/engine/detail/walk.h"

namespace lacuna::detail {

/// A whole backward pass that frees nothing, changes no grad(), and keeps every gradient. Unlike a Tape, it also sees
/// the ops inside checkpoint() and fuse().
class BackwardPass {
 public:
  struct Op {
    const Node* node;
    std::vector<Tensor> passed = {};  ///< To each input. An undefined gradient stands for zeros.
  };

  BackwardPass(const Tensor& result, const Tensor& seed);

  Tensor gradient(const GradSlot* slot) const { return walk_ ? walk_->gradient_of(slot) : Tensor(); }
  Tensor gradient(const Tensor& x) const { return gradient(impl(x).slot.get()); }
  /// The sum of the norms of its outputs' gradients.
  double received_by(const Node& node) const;

  const Tensor out;
  std::vector<Op> ops;  ///< In the order in which they were recorded.

 private:
  std::optional<Walk> walk_;
};

/// The same pass again, with each gradient between two ops changed at random in its last digits. That hardly moves a
/// true gradient, but it swamps one that is what rounding has left of terms that cancel.
BackwardPass shaken_pass(const Tensor& out, const Tensor& seed);

/// `shaken` is the same gradient in a shaken_pass().
bool is_rounding_error(const Tensor& gradient, const Tensor& shaken);

/// As in "relu at main.cc:7".
inline std::string place_of(const Node& node) { return text(node.name, " at ", node.location); }

/// As in "the way is cut by a detach() at main.cc:3", for the cuts between `out` and these leaves; empty if there are
/// none. Cuts on the line of the `reader` are the likeliest, and hide the others.
std::string cuts_before(const Tensor& out, uint64_t leaves, const Node* reader = nullptr);

}  // namespace lacuna::detail
