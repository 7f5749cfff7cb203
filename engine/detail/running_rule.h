#pragma once

#include "lacuna/engine/record.h"

// What the library's own rules may ask of the walk that runs them, to spare a pass over memory.

namespace lacuna::detail {

/// The gradient that has reached this input from other ops, contiguous and in the input's dtype, or undefined. The
/// rule must add it to the one that it returns, and may overwrite it only if nothing else holds it.
Tensor take_gradient_so_far(const RuleContext& context, int input);

/// Whether nothing will read this saved tensor again, so that the rule may overwrite it.
bool is_last_use(const RuleContext& context, const Tensor& saved);

}  // namespace lacuna::detail
