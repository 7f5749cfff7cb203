#include "lacuna/engine/modes.h"

#include <utility>

#include "lacuna/engine/detail/thread_modes.h"

namespace lacuna {

using namespace detail;

bool is_grad_enabled() { return thread_modes().recording == Recording::on; }

GradMode::GradMode(bool enabled, SourceLocation location)
    : previous_(std::exchange(thread_modes().recording, enabled ? Recording::on : Recording::off)),
      previous_location_(std::exchange(thread_modes().grad_mode_location, location)) {}

GradMode::~GradMode() {
  thread_modes().recording = previous_;
  thread_modes().grad_mode_location = previous_location_;
}

}  // namespace lacuna
