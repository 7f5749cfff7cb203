#include "lacuna/tensor/detail/recycling.h"

#include <array>
#include <new>
#include <utility>

namespace lacuna::detail {
namespace {

constexpr std::size_t kStep = 32, kSizes = 32;

// AddressSanitizer must see each block freed.
#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kMostKeptBytes = 0;
#else
constexpr std::size_t kMostKeptBytes = 8 << 20;
#endif

struct Block {
  Block* next;
};

/// It has no destructor, since tensors may be freed after a thread's destructors have run.
struct Lists {
  std::array<Block*, kSizes> first{};
  std::size_t room = 0;
  bool has_started = false;
};
constinit thread_local Lists lists;

/// Lets the lists keep blocks from the thread's first allocation until its end.
struct Keeper {
  Keeper() { lists.room = kMostKeptBytes; }
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  ~Keeper() {
    lists.room = 0;
    for (Block*& first : lists.first) {
      while (first != nullptr) ::operator delete(std::exchange(first, first->next));
    }
  }
};

std::size_t steps_for(std::size_t bytes) { return bytes / kStep + 1; }

}  // namespace

void* take_small_block(std::size_t bytes) {
  const std::size_t steps = steps_for(bytes);
  if (steps < kSizes && lists.first[steps] != nullptr) {
    lists.room += steps * kStep;
    return std::exchange(lists.first[steps], lists.first[steps]->next);
  }
  if (!std::exchange(lists.has_started, true)) {
    thread_local const Keeper keeper;
  }
  return ::operator new(steps * kStep);
}

void recycle_small_block(void* block, std::size_t bytes) noexcept {
  const std::size_t steps = steps_for(bytes);
  if (steps >= kSizes || steps * kStep > lists.room) return ::operator delete(block);
  lists.room -= steps * kStep;
  lists.first[steps] = new (block) Block{lists.first[steps]};
}

}  // namespace lacuna::detail
