#pragma once

#include <string>
#include <vector>

#include "lacuna/inspect/detail/tape_listing.h"
#include "lacuna/inspect/tape_pictures.h"

namespace lacuna::detail {

/// The part of a tape that a picture shows, and what a backward pass does there.
struct TapeView {
  /// A tensor that a step reads. Its gradients are undefined where there are none.
  struct Input {
    std::size_t tensor;
    bool is_parameter = false;  ///< Of the step's module.
    Tensor local = {};          ///< The op's own Jacobian [output's elements, input's elements], if that is small.
    Tensor passed = {};         ///< What this step gives it.
    Tensor total = {};          ///< What it has after this step.
  };

  struct Output {
    std::size_t tensor;
    Tensor upstream = {};
  };

  /// The entries of the tape from `first` to `last`: one op, or one call of a module.
  struct Step {
    std::size_t first, last;
    std::string module = {};
    std::vector<Input> inputs = {};
    std::vector<Output> outputs = {};
  };

  /// Of one step's inputs, and of its outputs, a picture shows no more.
  static constexpr std::size_t kMostLinks = 24;

  TapeView(const Tape& whole, const TapePictureOptions& options);

  /// The first of an op's nodes; only a checkpoint has more.
  Node& node_of(std::size_t op) const { return *tape.impl().nodes_of[op][0]; }

  const Tape& tape;
  /// In the order of the backward pass.
  std::vector<Step> steps;
  std::vector<std::string> notices;
};

}  // namespace lacuna::detail
