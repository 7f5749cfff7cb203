#pragma once

#include <cstdint>
#include <functional>
#include <unordered_map>
#include <vector>

#include "lacuna/tensor/call.h"
#include "lacuna/tensor/detail/rerun.h"
#include "lacuna/tensor/random.h"

namespace lacuna::detail {

/// Lets a check call a function many times and leave no trace. What this thread changes in older tensors, gradients,
/// generators and caches is put back before the next call and at the end, so a call's tape can be walked until then.
class Trial {
 public:
  /// A tensor that the function read or wrote, but did not make.
  struct Captured {
    Tensor tensor;
    SourceLocation location;  ///< Of its first use.
    bool is_on_tape = false;
  };

  Trial();
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial();

  static bool is_running() { return innermost_ != nullptr; }

  /// Every call gets the same random numbers.
  template <class Function>
  auto call(const Function& function) {
    start_again();
    const RandomReplay replay(random_log_);
    return function();
  }
  /// Of the last call, once its result has been dropped.
  std::vector<Captured> captured() const;

  // The library calls these whether or not there is a trial.

  /// Whether there is a trial, and x's memory is older than its last call.
  static bool guards(const Tensor& x);
  static void reads(const Tensor& x, bool is_recorded);
  /// Comes before the write.
  static void writes(const Tensor& x);
  /// Comes before a change to a variable of the host. Its destructor must call forget().
  template <class T>
  static void keep(T& variable) {
    if (innermost_ == nullptr || innermost_->variables_.contains(&variable)) return;
    innermost_->variables_.emplace(&variable, [&variable, was = variable] { variable = was; });
  }
  static void forget(const void* variable);

 private:
  void start_again();

  static inline constinit thread_local Trial* innermost_ = nullptr;
  Trial* const outer_;
  uint64_t epoch_;
  std::vector<RandomStream> random_log_;
  std::vector<Captured> captured_;
  std::unordered_map<const TensorImpl*, std::size_t> places_;  // In captured_.
  std::vector<std::function<void()>> undo_;
  std::unordered_map<const void*, std::function<void()>> variables_;
};

}  // namespace lacuna::detail
