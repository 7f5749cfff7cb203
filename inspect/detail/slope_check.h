#pragma once

#include <string>
#include <vector>

#include "lacuna/inspect/detail/slope_probe.h"

namespace lacuna::detail {

/// What messages call the tensors. Outputs without a name are numbered.
struct SlopeNames {
  std::vector<std::string> inputs, outputs = {};
  bool notes_zero_slopes = true;  ///< Second derivatives are often zero.
};

/// Judges the first derivatives of a function with respect to the inputs that require a gradient.
CheckResult check_slopes(const SlopeProbe::Function& function, const std::vector<Tensor>& inputs,
                         const SlopeNames& names, const GradcheckOptions& options);

}  // namespace lacuna::detail
