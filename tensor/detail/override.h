#pragma once

#include <type_traits>
#include <utility>

namespace lacuna::detail {

/// Gives a variable another value while it lives.
template <class T>
class Override {
 public:
  Override(T& variable, std::type_identity_t<T> value)
      : variable_(variable), previous_(std::exchange(variable, std::move(value))) {}
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { variable_ = std::move(previous_); }

 private:
  T& variable_;
  T previous_;
};

}  // namespace lacuna::detail
