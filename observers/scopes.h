#pragma once

// Scopes in which ops are watched. Each holds for the thread that made it, and they nest.

namespace lacuna {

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
