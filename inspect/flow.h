#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "lacuna/inspect/check_result.h"
#include "lacuna/tensor/tensor.h"

// Whether gradients arrive, and if not, where they stop. The walks start from a random upstream gradient, free nothing
// and change no grad(), so make them before backward().

namespace lacuna {

/// Narrows the question to one position of each tensor. The tokens of [batch, tokens, width] need dim = -2.
struct FlowOptions {
  int dim = 0;                            ///< Of both tensors; a negative one counts from the last.
  std::optional<std::int64_t> from = {};  ///< The position in `out`; all if absent.
  std::optional<std::int64_t> to = {};    ///< The position in x; all if absent.
};

/// Whether any gradient other than zero reaches x from `out`. It is an Error if x does not require one.
CheckResult flows_to(const Tensor& out, const Tensor& x, const FlowOptions& options = {});

/// Whether each of the parameters that is learnable gets a finite gradient that is not all zeros.
CheckResult trains_all(const Tensor& loss, const TensorMap& parameters);

struct TrainingCheckOptions {
  TensorMap frozen = {};            ///< What is meant to be frozen. It may be among the parameters.
  std::vector<Tensor> inputs = {};  ///< Leaves that require a gradient on purpose, but are not parameters.
  double least_norm = 1e-12;        ///< A gradient below this has vanished.
};

/// The strict form, for a loss with one element. It also fails if a parameter is frozen by accident, if a learnable
/// leaf behind the loss is not among the parameters, and if a gradient has vanished or is only rounding error.
CheckResult trains_exactly(const Tensor& loss, const TensorMap& parameters, const TrainingCheckOptions& options = {});

/// Whether none of them requires a gradient, so that no optimizer changes them.
CheckResult is_frozen(const TensorMap& parameters);
CheckResult is_frozen(const Tensor& parameter);

}  // namespace lacuna
