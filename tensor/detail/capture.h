#pragma once

#include <cstdint>
#include <memory>
#include <unordered_set>
#include <vector>

#include "lacuna/tensor/detail/allocator.h"
#include "lacuna/tensor/random.h"

namespace lacuna::detail {

class Storage;

/// What a CUDA graph needs beside its kernels: their memory, and the work that the host did for them.
struct Capture {
  static constexpr std::int64_t kMostDraws = 4096;

  explicit Capture(Device on);

  /// For memory from before the capture, which must stay where it is.
  void keep(std::shared_ptr<const void> owner) { kept.insert(std::move(owner)); }

  const Device device;
  const std::shared_ptr<Arena> arena;
  std::unordered_set<std::shared_ptr<const void>> kept;
  /// Changed in place, so each replay counts as a write.
  std::unordered_set<std::shared_ptr<Storage>> written;
  /// One for each random op. Before a replay, each draws a key for its place in `keys`.
  std::vector<Generator*> generators;
  const Tensor keys;
};

/// The capture that this thread is making, or null.
Capture*& current_capture();

/// Refuses work that a replay could not repeat.
void require_no_capture(const char* what);

}  // namespace lacuna::detail
