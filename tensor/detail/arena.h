#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "lacuna/tensor/detail/allocator.h"

namespace lacuna::detail {

/// The memory of one CUDA graph. Its kernels hold the addresses, so nothing goes back to the device while it lives.
class Arena {
 public:
  void* take(Device device, std::int64_t bytes);
  void give_back(void* data);
  /// Segments are then opened in the order that they were made in, so a step that is captured again lands where it did.
  void rewind();

 private:
  using Place = std::pair<std::size_t, std::int64_t>;  // A segment, and an offset in it.

  std::mutex mutex_;
  std::deque<Allocation> segments_;
  std::size_t opened_ = 0;
  std::map<Place, std::int64_t> gaps_;
  std::map<void*, std::pair<Place, std::int64_t>> taken_;
};

}  // namespace lacuna::detail
