#pragma once

#include <string_view>

namespace lacuna::detail {

/// Hears of every op and gradient rule that one thread runs. Calls nest.
class CallObserver {
 public:
  virtual ~CallObserver() = default;
  virtual void enter(std::string_view name, bool is_rule) = 0;
  virtual void leave() = 0;
};

/// This thread's, or null.
CallObserver*& call_observer();

/// What an OpScope does for an op.
class ObservedRule {
 public:
  explicit ObservedRule(std::string_view name) : observer_(call_observer()) {
    if (observer_ != nullptr) observer_->enter(name, true);
  }
  ObservedRule(const ObservedRule&) = delete;
  ObservedRule& operator=(const ObservedRule&) = delete;
  ~ObservedRule() {
    if (observer_ != nullptr) observer_->leave();
  }

 private:
  CallObserver* observer_;
};

}  // namespace lacuna::detail
