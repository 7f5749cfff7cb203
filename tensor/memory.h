#pragma once

#include <cstdint>

#include "lacuna/tensor/device.h"

namespace lacuna {

/// Bytes of tensors, patterns and plans on one device. CPU tensors of up to 16 bytes are not counted.
struct MemoryStats {
  std::int64_t allocated = 0;
  std::int64_t peak = 0;       ///< The most allocated since reset_peak_memory().
  std::int64_t cached = 0;     ///< Freed, and kept for reuse.
  std::int64_t requested = 0;  ///< The sum of all allocations so far.
};

MemoryStats memory_stats(Device device = Device::cpu());
void reset_peak_memory(Device device = Device::cpu());
/// Gives the cached memory back.
void empty_cache(Device device = Device::cpu());

/// An allocation that would take the total past the limit is an Error. The default is what the device has,
/// or less if a container or `ulimit -v` allows less.
void set_memory_limit(std::int64_t bytes, Device device = Device::cpu());
std::int64_t memory_limit(Device device = Device::cpu());

/// For tests and sanitizers: every allocation gets its exact size, is filled with NaN bytes and is never reused.
void set_memory_checks(bool on);

}  // namespace lacuna
