#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <optional>
#include <string>

namespace char_lm {

/// A bar that redraws itself on a terminal. In a log it leaves only the lines that have a validation loss.
class ProgressBar {
 public:
  ProgressBar(std::int64_t step, std::int64_t steps, std::int64_t tokens_per_step)
      : steps_(steps), tokens_per_step_(tokens_per_step), step_(step) {}

  /// Counts the time since the last call as training, up to this step.
  void reached(std::int64_t step) {
    const std::chrono::duration<double> taken = Clock::now() - since_;
    tokens_per_second_ = static_cast<double>((step - step_) * tokens_per_step_) / taken.count();
    step_ = step;
  }

  void draw(double loss, std::optional<double> validation_loss) {
    if (validation_loss || on_terminal_) {
      constexpr std::int64_t kWidth = 24;
      const std::int64_t filled = kWidth * step_ / steps_;
      std::cout << (on_terminal_ ? "\r\x1b[K[" : "[") << std::string(filled, '#') << std::string(kWidth - filled, '.')
                << "] " << step_ << '/' << steps_ << std::fixed << std::setprecision(3) << "  loss " << loss << "  "
                << static_cast<std::int64_t>(tokens_per_second_) << " tokens/s";
      if (validation_loss) std::cout << "  val " << *validation_loss << '\n';
      std::cout << std::flush;
    }
    since_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;

  static bool is_terminal() {
    const char* kind = std::getenv("TERM");
    return isatty(STDOUT_FILENO) == 1 && (kind == nullptr || std::string(kind) != "dumb");
  }

  std::int64_t steps_, tokens_per_step_, step_;
  double tokens_per_second_ = 0;
  bool on_terminal_ = is_terminal();
  Clock::time_point since_ = Clock::now();
};

}  // namespace char_lm
