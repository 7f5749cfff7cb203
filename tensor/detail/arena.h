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
  /// Untouched memory has had no other use since rewind().
  void* take(Device device, int64_t bytes, bool is_untouched);
  /// Asks for one more give_back() before the memory is free, and returns its size. Both ignore foreign memory.
  int64_t hold(void* data);
  void give_back(void* data);
  /// Segments are then opened in the order that they were made in, so a step that is captured again lands where it did.
  void rewind();

 private:
  using Place = std::pair<std::size_t, int64_t>;  // A segment, and an offset in it.
  struct Block {
    Place place;
    int64_t bytes;
    int holders = 1;
  };

  std::mutex mutex_;
  std::deque<Allocation> segments_;
  std::size_t opened_ = 0;
  std::map<Place, int64_t> gaps_;
  std::map<void*, Block> taken_;
};

}  // namespace lacuna::detail
