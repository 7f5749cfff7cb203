#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {

/// Watches a connection that can fail between calls, while the program waits for work that will never finish.
class Watchdog {
 public:
  /// `poll` returns the failure, or nothing. After one, `cancel` must end the work under way, and may take any time. If
  /// the program has not asked for the failure within `patience`, it is stuck elsewhere, and the process is ended.
  Watchdog(std::function<std::string()> poll, std::function<void()> cancel,
           std::chrono::milliseconds patience = std::chrono::seconds(60))
      : thread_(&Watchdog::watch, this, std::move(poll), std::move(cancel), patience) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { stop(); }

  /// Throws the failure, if there has been one. The connection is not cancelled while the result is held.
  std::unique_lock<std::mutex> require_working() {
    std::unique_lock in_use(*in_use_);
    const std::scoped_lock lock(mutex_);
    if (failure_.empty()) return in_use;
    is_done_ = true;
    changed_.notify_one();
    fail(failure_);
  }

  /// Returns whether the connection still works.
  bool stop() {
    {
      const std::scoped_lock lock(mutex_);
      is_done_ = true;
    }
    changed_.notify_one();
    if (thread_.joinable()) thread_.join();
    return failure_.empty();
  }

 private:
  void watch(const std::function<std::string()>& poll, const std::function<void()>& cancel,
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

  /// Shared with the thread that cancels, which may outlive this.
  const std::shared_ptr<std::mutex> in_use_ = std::make_shared<std::mutex>();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string failure_;
  bool is_done_ = false;
  std::thread thread_;
};

}  // namespace lacuna::detail
