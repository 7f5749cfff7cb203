#pragma once

#include <cstdint>

// Learning rates as functions of the step, counted from 0: optimizer.set_learning_rate(schedule(step)).

namespace lacuna::nn {

/// Rises in a straight line to reach the peak on step warmup_steps - 1, and stays there.
struct WarmupSchedule {
  double peak = 1e-3;
  std::int64_t warmup_steps = 0;

  double operator()(std::int64_t step) const;
};

/// After the same warm-up, falls along half a cosine to reach the floor on step total_steps, and stays there.
struct CosineSchedule {
  double peak = 1e-3;
  std::int64_t warmup_steps = 0;
  std::int64_t total_steps = 0;
  double floor = 0;

  double operator()(std::int64_t step) const;
};

}  // namespace lacuna::nn
