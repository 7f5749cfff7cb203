#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "lacuna/tensor/detail/recycling.h"

namespace lacuna::detail {

/// Something that may own the next link of a long chain, as a node owns those of its inputs. Freeing a million by
/// recursion would overflow the stack, so those that a destructor drops wait in a list until it has returned.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  template <class T, class... Arguments>
  static std::shared_ptr<T> make(Arguments&&... arguments) {
    return std::shared_ptr<T>(new T(std::forward<Arguments>(arguments)...), drop, Recycling<T>());
  }

  static void* operator new(std::size_t bytes) { return take_small_block(bytes); }
  static void operator delete(void* block, std::size_t bytes) { recycle_small_block(block, bytes); }

 private:
  static void drop(Link* link) {
    static constinit thread_local Link* waiting = nullptr;
    static constinit thread_local bool is_freeing = false;
    link->next_waiting_ = std::exchange(waiting, link);
    if (std::exchange(is_freeing, true)) return;
    while (waiting != nullptr) delete std::exchange(waiting, waiting->next_waiting_);
    is_freeing = false;
  }

  Link* next_waiting_ = nullptr;
};

}  // namespace lacuna::detail
