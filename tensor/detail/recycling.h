#pragma once

#include <cstddef>
#include <memory>
#include <vector>

// Each op makes several small objects, and a tape frees thousands at once, which is more than malloc keeps at hand.
// So each thread keeps its own lists of freed ones.

namespace lacuna::detail {

void* take_small_block(std::size_t bytes);
void recycle_small_block(void* block, std::size_t bytes) noexcept;

template <class T>
struct Recycling {
  using value_type = T;

  Recycling() = default;
  template <class U>
  Recycling(const Recycling<U>& /*other*/) {}

  T* allocate(std::size_t count) { return static_cast<T*>(take_small_block(count * sizeof(T))); }
  void deallocate(T* data, std::size_t count) noexcept {
    recycle_small_block(static_cast<void*>(data), count * sizeof(T));
  }
  bool operator==(const Recycling&) const = default;
};

template <class T>
using RecycledVector = std::vector<T, Recycling<T>>;

template <class T, class... Arguments>
std::shared_ptr<T> make_recycled(Arguments&&... arguments) {
  return std::allocate_shared<T>(Recycling<T>(), std::forward<Arguments>(arguments)...);
}

}  // namespace lacuna::detail
