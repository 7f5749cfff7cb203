#pragma once

#include "lacuna/tensor/call.h"

// Scopes that change how ops behave. Each holds for the thread that made it, and they nest.

namespace lacuna {
namespace detail {
enum class Recording : char;
}

/// Whether ops are being recorded. Inside a gradient rule, it says whether the gradient will be differentiated again.
bool is_grad_enabled();

/// Turns recording on or off while it lives.
class GradMode {
 public:
  [[nodiscard]] explicit GradMode(bool enabled, SourceLocation location = SourceLocation::current());
  GradMode(const GradMode&) = delete;
  GradMode& operator=(const GradMode&) = delete;
  ~GradMode();

 private:
  detail::Recording previous_;
  SourceLocation previous_location_;
};

/// While it lives nothing is recorded, and in-place ops may change learnable tensors and write through views.
class NoGrad : GradMode {
 public:
  [[nodiscard]] NoGrad(SourceLocation location = SourceLocation::current()) : GradMode(false, location) {}
};

}  // namespace lacuna
