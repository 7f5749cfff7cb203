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

/// While it lives, the first op or gradient rule that makes a NaN or an infinity throws. It reads every result: slow.
class DetectAnomaly {
 public:
  [[nodiscard]] DetectAnomaly();
  DetectAnomaly(const DetectAnomaly&) = delete;
  DetectAnomaly& operator=(const DetectAnomaly&) = delete;
  ~DetectAnomaly();
};

/// While it lives, nodes keep all their inputs and outputs, not only what their rules need, so a Tape can show them.
class KeepValues {
 public:
  [[nodiscard]] KeepValues();
  KeepValues(const KeepValues&) = delete;
  KeepValues& operator=(const KeepValues&) = delete;
  ~KeepValues();
};

}  // namespace lacuna
