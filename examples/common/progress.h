#pragma once

#include <unistd.h>

#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <optional>
#include <string>

namespace examples {

/// A bar that redraws itself on a terminal. In a log it leaves only the lines that have a validation loss.
class ProgressBar {
 public:
  ProgressBar(std::int64_t step, std::int64_t steps, std::int64_t tokens_per_step)
      : steps_(steps), tokens_per_step_(tokens_per_step), first_step_(step), step_(step) {}

  /// Counts the time since draw() or restart() as training, up to this step, and returns those seconds.
  double reached(std::int64_t step) {
    const std::chrono::duration<double> taken = Clock::now() - since_;
    tokens_per_second_ = static_cast<double>((step - step_) * tokens_per_step_) / taken.count();
    step_ = step;
    return taken.count();
  }

  void draw(double loss, std::optional<double> validation_loss) {
    if (validation_loss || on_terminal_) {
      constexpr std::int64_t kWidth = 24;
      const std::int64_t filled = kWidth * step_ / steps_;
      std::cout << (on_terminal_ ? "\r\x1b[K[" : "[") << std::string(filled, '#') << std::string(kWidth - filled, '.')
                << "] " << step_ << '/' << steps_ << std::fixed << std::setprecision(3) << "  loss " << loss << "  "
                << static_cast<std::int64_t>(tokens_per_second_) << " tokens/s  " << time_left() << " left";
      if (validation_loss) std::cout << "  val " << *validation_loss << '\n';
      std::cout << std::flush;
    }
    restart();
  }

  void restart() { since_ = Clock::now(); }

 private:
  using Clock = std::chrono::steady_clock;

  static bool is_terminal() {
    const char* kind = std::getenv("TERM");
    return isatty(STDOUT_FILENO) == 1 && (kind == nullptr || std::string(kind) != "dumb");
  }

  std::string time_left() const {
    const std::chrono::duration<double> taken = Clock::now() - start_;
    const std::int64_t seconds =
        std::llround(taken.count() * static_cast<double>(steps_ - step_) / static_cast<double>(step_ - first_step_));
    return std::to_string(seconds / 60) + (seconds % 60 < 10 ? ":0" : ":") + std::to_string(seconds % 60);
  }

  std::int64_t steps_, tokens_per_step_, first_step_, step_;
  double tokens_per_second_ = 0;
  bool on_terminal_ = is_terminal();
  Clock::time_point start_ = Clock::now(), since_ = start_;
};

}  // namespace examples
