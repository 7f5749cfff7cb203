#pragma once

#include <cstdint>
#include <optional>

#include "lacuna/inspect/check_result.h"
#include "lacuna/tensor/tensor.h"

// Whether gradients arrive, and if not, where they stop. The walks free nothing and change no grad(), so make them
// before backward().

namespace lacuna {

/// Narrows the question to one position of each tensor.
struct FlowOptions {
  /// Of both tensors. By default the positions are the tokens of [..., tokens, width], as for dependencies().
  std::optional<int> dim = {};
  std::optional<std::int64_t> from = {};  ///< The position in `out`; all if absent.
  std::optional<std::int64_t> to = {};    ///< The position in x; all if absent.
};

/// Whether a gradient that is more than rounding error reaches x from `out`. It is an Error if x does not require one,
/// or if what arrives is not finite.
CheckResult flows_to(const Tensor& out, const Tensor& x, const FlowOptions& options = {});

/// Whether none of them requires a gradient, so that no optimizer changes them.
CheckResult is_frozen(const TensorMap& parameters);
CheckResult is_frozen(const Tensor& parameter);

}  // namespace lacuna
