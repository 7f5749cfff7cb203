#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "lacuna/tensor/device.h"

namespace lacuna::detail {

/// Memory from a device's caching allocator, aligned to 64 bytes.
class Allocation {
 public:
  Allocation() = default;
  Allocation(Device device, int64_t bytes);
  Allocation(void* borrowed, std::shared_ptr<void> owner) : data_(borrowed), owner_(std::move(owner)) {}
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  void* data() const { return data_; }
  int64_t bytes() const { return bytes_; }
  bool is_in_an_arena() const { return bytes_ > 0 && owner_ != nullptr; }

 private:
  Device device_ = Device::cpu();
  int64_t bytes_ = 0;
  bool cacheable_ = false;
  void* data_ = nullptr;
  std::shared_ptr<void> owner_;  // An Arena, or if bytes_ is 0 the lender.
};

bool memory_checks_enabled();

/// Refuses `count` items of `size` bytes if they would not fit under the device's limit.
void require_memory(Device device, int64_t count, int64_t size);

/// Host memory that is not a tensor's, and counts against the limit. Failing to get it is an Error.
void* allocate_charged(int64_t bytes);
void release_charged(void* data, int64_t bytes);

template <class T>
struct ChargedAllocator {
  using value_type = T;

  ChargedAllocator() = default;
  template <class U>
  ChargedAllocator(const ChargedAllocator<U>& /*other*/) {}

  T* allocate(std::size_t count) { return static_cast<T*>(allocate_charged(count * sizeof(T))); }
  void deallocate(T* data, std::size_t count) { release_charged(static_cast<void*>(data), count * sizeof(T)); }
  bool operator==(const ChargedAllocator&) const = default;
};

/// A vector whose length a user's input decides: growing past the memory limit is an Error.
template <class T>
using HostVector = std::vector<T, ChargedAllocator<T>>;

}  // namespace lacuna::detail
