#include "lacuna/tensor/detail/shared_storage.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <ranges>

#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {
namespace {

/// Ranges of addresses that do not overlap. The CPU and the GPUs have one address space.
class Ranges {
 public:
  struct Range {
    std::byte *begin, *end;
    std::weak_ptr<Storage> storage;
  };

  auto overlapping(std::byte* begin, std::byte* end) {
    const auto first = by_end_.upper_bound(begin);
    return std::ranges::subrange(
        first, std::find_if(first, by_end_.end(), [&](const auto& entry) { return entry.second.begin >= end; }));
  }

  /// It replaces those that it overlaps.
  void put(const Range& range) {
    const auto [first, last] = overlapping(range.begin, range.end);
    by_end_.erase(first, last);
    by_end_.emplace(range.end, range);
    if (by_end_.size() <= 2 * size_when_swept_) return;
    std::erase_if(by_end_, [](const auto& entry) { return entry.second.storage.expired(); });
    size_when_swept_ = by_end_.size();
  }

  std::mutex mutex;

 private:
  std::map<std::byte*, Range> by_end_;
  std::size_t size_when_swept_ = 0;
};

Ranges& known() {
  static Ranges& ranges = *new Ranges;
  return ranges;
}

}  // namespace

void note_lent(const std::shared_ptr<Storage>& storage) {
  if (storage->bytes == 0) return;  // It is empty, or was noted when it was borrowed.
  const std::scoped_lock lock(known().mutex);
  known().put({storage->data(), storage->data() + storage->bytes, storage});
}

std::shared_ptr<Storage> storage_for(std::byte* data, int64_t bytes) {
  const std::scoped_lock lock(known().mutex);
  std::shared_ptr<Storage> storage;
  Ranges::Range whole{data, data + bytes, {}};
  for (const auto& [end, range] : known().overlapping(data, data + bytes)) {
    const std::shared_ptr<Storage> living = range.storage.lock();
    if (living == nullptr) continue;
    require(storage == nullptr, "the memory overlaps two tensors that were imported apart, so the tape could not ",
            "follow a write to it; import the whole first, or a copy");
    storage = living;
    whole.begin = std::min(whole.begin, range.begin), whole.end = std::max(whole.end, end);
  }
  if (storage == nullptr) storage = std::make_shared<Storage>(data, nullptr);
  whole.storage = storage;
  known().put(whole);
  return storage;
}

}  // namespace lacuna::detail
