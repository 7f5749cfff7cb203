#pragma once

#include <cstdint>
#include <cute/arch/copy_sm90_desc.hpp>

namespace lacuna::detail::cuda {

/// The barriers of slots in shared memory, which one thread fills in turn and so many threads then release.
template <int kSlots, int kReaders>
struct Ring {
  __device__ void initialize() {
    for (int slot = 0; slot < kSlots; ++slot)
      cute::initialize_barrier(filled[slot]), cute::initialize_barrier(freed[slot], kReaders);
  }
  __device__ void wait_until_free(unsigned turn) { cute::wait_barrier(freed[turn % kSlots], (turn / kSlots + 1) % 2); }
  __device__ void wait_until_filled(unsigned turn) { cute::wait_barrier(filled[turn % kSlots], turn / kSlots % 2); }
  /// One lane could arrive for its warp, but racecheck then reports the other lanes' reads.
  __device__ void release(unsigned turn) { cute::arrive_barrier(freed[turn % kSlots]); }

  uint64_t filled[kSlots], freed[kSlots];
};

}  // namespace lacuna::detail::cuda
