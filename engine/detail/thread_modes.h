#pragma once

#include <functional>

#include "lacuna/engine/record.h"

namespace lacuna::detail {

/// What the scopes that one thread is in have set.
struct ThreadModes {
  bool grad_enabled = true;
  /// Of the innermost GradMode; unknown inside a walk.
  SourceLocation grad_mode_location;
  int anomaly_scopes = 0;
  int keep_values_scopes = 0;
  /// Is shown what each op reads, while a checkpoint's function runs.
  const std::function<void(TensorList)>* on_read = nullptr;
};

ThreadModes& thread_modes();

}  // namespace lacuna::detail
