#pragma once

#include <vector>

#include "lacuna/engine/modes.h"

namespace lacuna::detail {

class CheckpointRun;
class Storage;

enum class Recording : char {
  on,
  off,
  off_in_a_walk,  ///< Gradients are constants without anyone's asking, so nothing is cut off.
};

/// Memory that a rule or a hook is shown, and that others share.
struct Lent {
  const char* complaint;  ///< For a write to it.
  std::vector<const Storage*> storages = {};
};

/// What the scopes that one thread is in have set.
struct ThreadModes {
  Recording recording = Recording::on;
  SourceLocation grad_mode_location = {};  ///< Of the innermost GradMode.
  int anomaly_scopes = 0;
  int keep_values_scopes = 0;
  CheckpointRun* checkpoint = nullptr;  ///< The innermost whose function is running.
  const Lent* lent = nullptr;
};

inline ThreadModes& thread_modes() {
  static constinit thread_local ThreadModes modes;
  return modes;
}

inline bool is_detecting_anomalies() { return thread_modes().anomaly_scopes > 0; }

}  // namespace lacuna::detail
