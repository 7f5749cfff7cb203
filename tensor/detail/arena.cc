#include "lacuna/tensor/detail/arena.h"

#include <algorithm>

#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail {

void* Arena::take(Device device, int64_t bytes, bool is_untouched) {
  constexpr int64_t kAlignment = 256;  // As cuBLAS prefers.
  bytes = round_up(bytes, kAlignment);
  const std::scoped_lock lock(mutex_);
  auto gap = gaps_.end();
  for (auto each = gaps_.lower_bound({is_untouched ? opened_ : 0, 0}); each != gaps_.end(); ++each) {
    const auto [place, size] = *each;
    if (gap != gaps_.end() && place.first >= opened_) break;
    // A much smaller tensor would keep a large one out of the segment.
    const bool fits = size >= bytes && segments_[place.first].bytes() <= 4 * bytes;
    if (fits && (gap == gaps_.end() || size < gap->second)) gap = each;
  }
  if (gap == gaps_.end()) {
    const NoCapture from_the_device;
    segments_.emplace_back(device, bytes);
    gap = gaps_.emplace(Place{segments_.size() - 1, 0}, bytes).first;
  }
  const auto [place, size] = *gap;
  opened_ = std::max(opened_, place.first + 1);
  gaps_.erase(gap);
  if (size > bytes) gaps_.emplace(Place{place.first, place.second + bytes}, size - bytes);
  void* data = static_cast<char*>(segments_[place.first].data()) + place.second;
  taken_.emplace(data, Block{place, bytes});
  return data;
}

int64_t Arena::hold(void* data) {
  const std::scoped_lock lock(mutex_);
  const auto block = taken_.find(data);
  if (block == taken_.end()) return 0;
  ++block->second.holders;
  return block->second.bytes;
}

void Arena::give_back(void* data) {
  const std::scoped_lock lock(mutex_);
  const auto block = taken_.find(data);
  if (block == taken_.end() || --block->second.holders > 0) return;
  const auto gap = gaps_.emplace(block->second.place, block->second.bytes).first;
  taken_.erase(block);
  const auto join_the_next = [&](auto left) {
    const auto right = gaps_.find({left->first.first, left->first.second + left->second});
    if (right == gaps_.end()) return;
    left->second += right->second;
    gaps_.erase(right);
  };
  join_the_next(gap);
  if (gap != gaps_.begin()) join_the_next(std::prev(gap));
}

void Arena::rewind() {
  const std::scoped_lock lock(mutex_);
  opened_ = 0;
}

}  // namespace lacuna::detail
