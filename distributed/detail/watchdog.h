#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

namespace lacuna::detail {

/// Watches a connection that can fail between calls, while the program waits for work that will never finish.
class Watchdog {
 public:
  /// `poll` returns the failure, or nothing. After one, `cancel` must end the work under way, and may take any time. If
  /// the program has not asked for the failure within `patience`, it is stuck elsewhere, and the process is ended.
  Watchdog(std::function<std::string()> poll, std::function<void()> cancel,
           std::chrono::milliseconds patience = std::chrono::seconds(60));
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() { stop(); }

  /// Throws the failure, if there has been one. The connection is not cancelled while the result is held.
  std::unique_lock<std::mutex> require_working();
  /// Returns whether the connection still works.
  bool stop();

 private:
  void watch(const std::function<std::string()>& poll, const std::function<void()>& cancel,
             std::chrono::milliseconds patience);

  /// Shared with the thread that cancels, which may outlive this.
  const std::shared_ptr<std::mutex> in_use_ = std::make_shared<std::mutex>();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::string failure_;
  bool is_done_ = false;
  std::thread thread_;
};

}  // namespace lacuna::detail
