#include "lacuna/engine/modes.h"

#include <utility>

#include "lacuna/engine/detail/thread_modes.h"

namespace lacuna {
namespace {

constinit thread_local detail::ThreadModes modes;

}  // namespace

detail::ThreadModes& detail::thread_modes() { return modes; }

bool is_grad_enabled() { return modes.grad_enabled; }

GradMode::GradMode(bool enabled, SourceLocation location)
    : previous_(std::exchange(modes.grad_enabled, enabled)),
      previous_location_(std::exchange(modes.grad_mode_location, location)) {}

GradMode::~GradMode() {
  modes.grad_enabled = previous_;
  modes.grad_mode_location = previous_location_;
}

DetectAnomaly::DetectAnomaly() { ++modes.anomaly_scopes; }
DetectAnomaly::~DetectAnomaly() { --modes.anomaly_scopes; }

KeepValues::KeepValues() { ++modes.keep_values_scopes; }
KeepValues::~KeepValues() { --modes.keep_values_scopes; }

}  // namespace lacuna
