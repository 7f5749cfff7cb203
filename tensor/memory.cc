#include "lacuna/tensor/memory.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include <sys/mman.h>
#include "lacuna/tensor/detail/allocator.h"
#include "lacuna/tensor/detail/arena.h"
#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/host_memory.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/portable.h"

namespace lacuna {
namespace {

constexpr int64_t kAlignment = 64;
/// Gathers from a large tensor would otherwise miss the cache of page addresses.
constexpr int64_t kLeastForHugePages = 4 << 20;

std::atomic<bool> memory_checks{false};

/// Sixteen sizes for each power of two, so that tensors of nearly one size share blocks.
int64_t size_class(int64_t bytes) {
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)));
  return detail::round_up(bytes, std::max(kAlignment, power / 16));
}

/// One device's accounts and its lists of freed blocks. A GPU has one stream, so a freed block can be reused at once.
class Pool {
 public:
  explicit Pool(Device device)
      : device_(device),
        limit_(device.is_cpu() ? detail::host_memory()
                               : static_cast<int64_t>(detail::gpu::total_memory(device.index()))) {}

  void* allocate(int64_t bytes, bool cacheable) {
    const std::scoped_lock lock(mutex_);
    require_room(bytes);
    void* data = cacheable ? reuse(size_class(bytes)) : nullptr;
    if (data == nullptr) data = fresh(cacheable ? size_class(bytes) : bytes);
    count(bytes);
    return data;
  }

  void release(void* data, int64_t bytes, bool cacheable) {
    const std::scoped_lock lock(mutex_);
    count(-bytes);
    if (!cacheable) return system_release(data);
    free_blocks_[size_class(bytes)].push_back(data);
    stats_.cached += size_class(bytes);
  }

  void check(int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    require_room(bytes);
  }

  /// For a container on the host, which wants neither a size class nor the cache.
  void* allocate_plain(int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    require_room(bytes);
    if (bytes > limit_ - stats_.allocated - stats_.cached) trim_to(0);
    void* data = insist(bytes, [&] { return std::malloc(std::max<int64_t>(bytes, 1)); });
    count(bytes);
    return data;
  }

  MemoryStats stats() {
    const std::scoped_lock lock(mutex_);
    return stats_;
  }

  void reset_peak() {
    const std::scoped_lock lock(mutex_);
    stats_.peak = stats_.allocated;
  }

  void empty() {
    const std::scoped_lock lock(mutex_);
    trim_to(0);
  }

  std::atomic<int64_t>& limit() { return limit_; }

 private:
  void require_room(int64_t bytes) const {
    const int64_t limit = limit_;
    detail::require(bytes <= limit - stats_.allocated, "cannot allocate ", bytes, " bytes on ", device_, ": ",
                    stats_.allocated, " are in use and the memory limit is ", limit);
  }

  void count(int64_t bytes) {
    stats_.allocated += bytes;
    stats_.requested += std::max<int64_t>(bytes, 0);
    stats_.peak = std::max(stats_.peak, stats_.allocated);
    highest_ = std::max(highest_, stats_.allocated);
  }

  void* reuse(int64_t bytes) {
    const auto found = free_blocks_.find(bytes);
    if (found == free_blocks_.end() || found->second.empty()) return nullptr;
    void* data = found->second.back();
    found->second.pop_back();
    stats_.cached -= bytes;
    return data;
  }

  void* fresh(int64_t bytes) {
    // Changing sizes must not make the cache grow for ever: hold at most half as much again as was ever in use.
    constexpr int64_t kSlack = int64_t{64} << 20;
    trim_to(std::min<int64_t>(limit_, highest_ + highest_ / 2 + kSlack) - stats_.allocated - bytes);
    return insist(bytes, [&] { return system_allocate(bytes); });
  }

  /// The system may have less to give than the limit allows.
  template <class Ask>
  void* insist(int64_t bytes, const Ask& ask) {
    void* data = ask();
    if (data == nullptr) {
      trim_to(0);
      data = ask();
    }
    detail::require(data != nullptr, "cannot allocate ", bytes, " bytes: ", device_, " is out of memory");
    return data;
  }

  void trim_to(int64_t most_cached) {
    while (stats_.cached > most_cached && !free_blocks_.empty()) {
      const auto largest = std::prev(free_blocks_.end());
      if (void* data = reuse(largest->first)) system_release(data);
      if (largest->second.empty()) free_blocks_.erase(largest);
    }
  }

  void* system_allocate(int64_t bytes) const {
    if (device_.is_cuda()) return detail::gpu::allocate(device_.index(), bytes);
    void* data = nullptr;
    const bool is_large = bytes >= kLeastForHugePages;
    if (posix_memalign(&data, is_large ? sysconf(_SC_PAGESIZE) : kAlignment, bytes) != 0) return nullptr;
    if (is_large) madvise(data, bytes, MADV_HUGEPAGE);  // Only advice: it may be refused.
    return data;
  }

  void system_release(void* data) const {
    device_.is_cuda() ? detail::gpu::release(device_.index(), data) : std::free(data);
  }

  const Device device_;
  std::atomic<int64_t> limit_;
  std::mutex mutex_;
  MemoryStats stats_;
  int64_t highest_ = 0;
  std::map<int64_t, std::vector<void*>> free_blocks_;
};

// Pools are never destroyed, because a user's static tensors may outlive any static of ours.
Pool& pool(Device device) {
  if (device.is_cpu()) {
    static Pool& host = *new Pool(device);
    return host;
  }
  static std::deque<Pool>& gpus = *[] {
    auto* pools = new std::deque<Pool>;
    for (int index = 0; index < cuda_device_count(); ++index) pools->emplace_back(Device::cuda(index));
    return pools;
  }();
  return gpus[device.index()];
}

}  // namespace

MemoryStats memory_stats(Device device) { return pool(device).stats(); }
void reset_peak_memory(Device device) { pool(device).reset_peak(); }

void empty_cache(Device device) {
  pool(device).empty();
  // CUDA's own pool keeps what was freed until the stream is next waited for.
  if (device.is_cuda()) detail::gpu::wait(device.index());
}

void set_memory_limit(int64_t bytes, Device device) {
  detail::require(bytes >= 0, "set_memory_limit: bytes must not be negative, but is ", bytes);
  pool(device).limit() = bytes;
}
int64_t memory_limit(Device device) { return pool(device).limit(); }

void set_memory_checks(bool on) { memory_checks = on; }

namespace detail {

Allocation::Allocation(Device device, int64_t bytes) : device_(device), bytes_(bytes), cacheable_(!memory_checks) {
  if (bytes == 0) return;
  if (Capture* capture = device.is_cuda() ? current_capture() : nullptr) {
    require(device == capture->device, "a CapturedStep on ", capture->device, " cannot repeat work on ", device);
    data_ = capture->arena->take(device, bytes, capture->wants_untouched_memory);
    owner_ = capture->arena;
    capture->branches.touch(data_, true);
    return;
  }
  data_ = pool(device).allocate(bytes, cacheable_);
  if (cacheable_) return;
  constexpr int kNanByte = 0xff;
  if (device.is_cuda()) {
    gpu::fill_bytes(device.index(), data_, kNanByte, bytes);
  } else {
    std::memset(data_, kNanByte, bytes);
  }
}

Allocation::~Allocation() {
  if (bytes_ == 0) return;
  if (owner_ != nullptr) {
    static_cast<Arena*>(owner_.get())->give_back(data_);
  } else {
    pool(device_).release(data_, bytes_, cacheable_);
  }
}

bool memory_checks_enabled() { return memory_checks; }

void require_memory(Device device, int64_t count, int64_t size) {
  int64_t bytes = 0;
  require(!__builtin_mul_overflow(count, size, &bytes), "cannot allocate ", count, " items of ", size, " bytes");
  pool(device).check(bytes);
}

void* allocate_charged(int64_t bytes) { return pool(Device::cpu()).allocate_plain(bytes); }
void release_charged(void* data, int64_t bytes) { pool(Device::cpu()).release(data, bytes, false); }

}  // namespace detail
}  // namespace lacuna
