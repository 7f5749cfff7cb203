#include "lacuna/nn/schedules.h"

#include <cmath>
#include <numbers>

#include "lacuna/tensor/detail/check.h"

namespace lacuna::nn {

using detail::require;

double WarmupSchedule::operator()(int64_t step) const {
  const OpScope scope("WarmupSchedule");
  require(step >= 0 && warmup_steps >= 0, "step and warmup_steps must not be negative, but are ", step, " and ",
          warmup_steps);
  return step >= warmup_steps ? peak : peak * static_cast<double>(step + 1) / static_cast<double>(warmup_steps);
}

double CosineSchedule::operator()(int64_t step) const {
  const OpScope scope("CosineSchedule");
  const double warm = WarmupSchedule{peak, warmup_steps}(step);
  require(total_steps > 0 && total_steps >= warmup_steps, "total_steps must be positive and at least the ",
          warmup_steps, " of the warm-up, not ", total_steps);
  if (step < warmup_steps) return warm;
  if (step >= total_steps) return floor;
  const double progress = static_cast<double>(step - warmup_steps) / static_cast<double>(total_steps - warmup_steps);
  return floor + (peak - floor) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace lacuna::nn
