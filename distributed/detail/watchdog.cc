#include "lacuna/distributed/detail/watchdog.h"

#include <cstdlib>
#include <iostream>

#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {

Watchdog::Watchdog(std::function<std::string()> poll, std::function<void()> cancel, std::chrono::milliseconds patience)
    : thread_(&Watchdog::watch, this, std::move(poll), std::move(cancel), patience) {}

void Watchdog::watch(const std::function<std::string()>& poll, const std::function<void()>& cancel,
                     std::chrono::milliseconds patience) {
  constexpr std::chrono::milliseconds kInterval(100);
  std::unique_lock lock(mutex_);
  const auto is_done = [this] { return is_done_; };
  while (failure_.empty()) {
    if (changed_.wait_for(lock, kInterval, is_done)) return;
    failure_ = poll();
  }
  std::cerr << "lacuna: " + failure_ + '\n';  // The program may read results before its next collective tells it.
  std::thread([cancel, in_use = in_use_] {
    {
      const std::scoped_lock after_the_last_call(*in_use);
    }
    cancel();
  }).detach();
  if (!changed_.wait_for(lock, patience, is_done)) std::_Exit(EXIT_FAILURE);
}

std::unique_lock<std::mutex> Watchdog::require_working() {
  std::unique_lock in_use(*in_use_);
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) return in_use;
  is_done_ = true;
  changed_.notify_one();
  fail(failure_);
}

bool Watchdog::stop() {
  {
    const std::scoped_lock lock(mutex_);
    is_done_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
  return failure_.empty();
}

}  // namespace lacuna::detail
