#pragma once

#include <string>

#include "lacuna/nn/module.h"

// What keeps a module's or an optimizer's tensors from being lost when they are converted, loaded or saved.

namespace lacuna::detail {

/// How the names of an optimizer's settings begin in its state().
inline constexpr const char* kSettings = "settings.";

/// Refuses a conversion that would make a finite value infinite.
void require_in_range(const std::string& name, const Tensor& x, DType dtype);

/// Refuses what only a run that has diverged holds: NaN, and infinities too unless they are allowed.
void require_not_diverged(const std::string& name, const Tensor& x, bool allows_infinity = false);

/// `tensors` is the module's state_dict(), or a part of it.
struct ModuleChecks {
  /// The values must have just these names and shapes, and dtypes and contents that suit them.
  static void require_loadable(const nn::Module& module, const TensorMap& tensors, const TensorMap& values);
  static void require_savable(const nn::Module& module, const TensorMap& tensors);
};

}  // namespace lacuna::detail
