#pragma once

#include <cstdint>
#include <optional>

#include "lacuna/inspect/check_result.h"
#include "lacuna/tensor/tensor.h"

// Whether gradients arrive, and if not, where they stop. The walks start from a random upstream gradient, free nothing
// and change no grad(), so make them before backward().

namespace lacuna {

/// Narrows the question to one position of each tensor, such as a token.
struct FlowOptions {
  int dim = 0;                            ///< Of both tensors; a negative one counts from the last.
  std::optional<std::int64_t> from = {};  ///< The position in `out`; all if absent.
  std::optional<std::int64_t> to = {};    ///< The position in x; all if absent.
};

/// Whether any gradient other than zero reaches x from `out`. It is an Error if x does not require one.
CheckResult flows_to(const Tensor& out, const Tensor& x, const FlowOptions& options = {});

/// Whether each of the parameters that is learnable gets a finite gradient that is not all zeros.
CheckResult trains_all(const Tensor& loss, const TensorMap& parameters);

}  // namespace lacuna
