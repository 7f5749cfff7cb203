#pragma once

#include <utility>

namespace lacuna::detail {

/// This thread's T. Unlike a thread_local, it may still be used by the destructors that run after the thread's own,
/// such as a static object's.
template <class T>
T& per_thread() {
  thread_local T* object = nullptr;
  struct Owner {
    ~Owner() { delete std::exchange(object, nullptr); }
  };
  if (object == nullptr) {
    object = new T;
    thread_local const Owner owner;
  }
  return *object;
}

}  // namespace lacuna::detail
