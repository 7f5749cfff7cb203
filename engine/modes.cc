#include "lacuna/engine/modes.h"

#include <utility>

#include "lacuna/engine/detail/anomaly.h"

namespace lacuna {
namespace {

thread_local bool grad_enabled = true;
thread_local int anomaly_depth = 0;

}  // namespace

bool is_grad_enabled() { return grad_enabled; }
GradMode::GradMode(bool enabled) : previous_(std::exchange(grad_enabled, enabled)) {}
GradMode::~GradMode() { grad_enabled = previous_; }

DetectAnomaly::DetectAnomaly() { ++anomaly_depth; }
DetectAnomaly::~DetectAnomaly() { --anomaly_depth; }
int& detail::anomaly_scopes() { return anomaly_depth; }

}  // namespace lacuna
