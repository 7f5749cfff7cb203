#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lacuna/inspect/detail/tape_listing.h"
#include "lacuna/inspect/tape_pictures.h"

namespace lacuna::detail {

/// What has gone wrong with a gradient, from the least to the worst.
enum class Trouble { none, zero, cut, not_finite };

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
    Trouble trouble = Trouble::none;  ///< That begins here.
  };

  /// Of one step's inputs, and of its outputs, a picture shows no more.
  static constexpr std::size_t kMostLinks = 24;

  TapeView(const Tape& whole, const TapePictureOptions& options);
  /// The inside of one of the other view's modules, with its own modules folded.
  TapeView(const TapeView& outer, const Step& module);

  Trouble trouble_of(std::size_t tensor) const { return shared_->troubles[tensor]; }

  /// The first of an op's nodes; only a checkpoint has more.
  Node& node_of(std::size_t op) const { return *tape.impl().nodes_of[op][0]; }

  const Tape& tape;
  /// In the order of the backward pass.
  std::vector<Step> steps;
  std::vector<std::string> notices;

 private:
  /// One op's part in the backward pass.
  struct Gradients {
    std::vector<Tensor> received = {}, passed = {};
    std::vector<Tensor> totals = {};  ///< What each input has afterwards.
  };

  /// What a view has in common with those inside it, so that the pass and its hooks run once.
  struct Shared {
    std::size_t most_ops;
    std::vector<std::size_t> last_readers;  ///< For each tensor.
    std::vector<Trouble> troubles;          ///< For each tensor.
    std::vector<Gradients> gradients;       ///< For each op; empty where the pass has not come.
  };

  void fold(std::size_t first, std::size_t last, const std::string& outer);
  void find_cuts();
  void run_backward(const Tensor& seed);
  void fill_in(Step& step) const;
  Trouble trouble_in(std::size_t op) const;

  int depth_;
  std::shared_ptr<Shared> shared_;
};

}  // namespace lacuna::detail
