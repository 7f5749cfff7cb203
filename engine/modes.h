#pragma once

// Scopes that change how ops behave. Each holds for the thread that made it, and they nest.

namespace lacuna {

/// Whether ops are being recorded. Inside a gradient rule, it says whether the gradient will be differentiated again.
bool is_grad_enabled();

/// Turns recording on or off while it lives.
class GradMode {
 public:
  [[nodiscard]] explicit GradMode(bool enabled);
  GradMode(const GradMode&) = delete;
  GradMode& operator=(const GradMode&) = delete;
  ~GradMode();

 private:
  bool previous_;
};

/// While it lives nothing is recorded, and in-place ops may change learnable tensors and write through views.
class NoGrad : GradMode {
 public:
  [[nodiscard]] NoGrad() : GradMode(false) {}
};

/// While it lives, the first op or gradient rule that makes a NaN or an infinity throws. It reads every result: slow.
class DetectAnomaly {
 public:
  [[nodiscard]] DetectAnomaly();
  DetectAnomaly(const DetectAnomaly&) = delete;
  DetectAnomaly& operator=(const DetectAnomaly&) = delete;
  ~DetectAnomaly();
};

}  // namespace lacuna
