#pragma once

#include <cstdint>
#include <memory>

#include "lacuna/tensor/call.h"

namespace lacuna {
namespace detail {
class Communicator;
}

namespace distributed {

/// The numbers from `begin` up to, but not including, `end`.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - begin; }
};

/// The processes, or ranks, that mpirun or srun has started. A program that was started without them is one rank.
///
/// Make one at the top of main(), and use it from one thread at a time. It starts and ends MPI, unless the program has
/// started that already. If an exception destroys it, the whole job is ended when this process exits.
/// It is an Error if a launcher has started several tasks that MPI has not joined. A program that starts MPI itself
/// needs MPI_THREAD_SERIALIZED to use it from another thread, and such a call is otherwise an Error.
///
/// NCCL's transfers can fail after their calls have returned, as when a link is lost. A thread watches for that, prints
/// the failure and cancels them, so that a wait for the GPU ends. The rank's next collective or save is then an Error.
/// If it comes to none within a minute, its process is ended, and with it the job.
///
/// A call is collective if every rank must make it, in the same order. Ranks that differ all get an Error.
class World {
 public:
  World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  /// From 0 to size() - 1.
  int rank() const;
  int size() const;
  /// This rank's number among those on its machine.
  int local_rank() const;
  /// The ranks of a machine take its GPUs in turn. Without any, this is the CPU.
  Device device() const;
  /// This rank's part of `count` things. Where they do not divide evenly, the first ranks get one more.
  Range share(std::int64_t count) const;

  /// Collective: returns when every rank has called it. It does not wait for a GPU.
  void barrier(SourceLocation location = SourceLocation::current()) const;
  /// Collective: whether NCCL carries this device's tensors, as a CapturedStep needs. It does if no two ranks share a
  /// GPU.
  bool uses_nccl(Device device, SourceLocation location = SourceLocation::current()) const;
  /// The bytes of tensors that have come from other ranks so far. A reduction counts as it would on a ring.
  std::int64_t bytes_received() const;

  const std::shared_ptr<detail::Communicator>& impl() const { return impl_; }

 private:
  std::shared_ptr<detail::Communicator> impl_;
  int exceptions_at_start_;
};

}  // namespace distributed
}  // namespace lacuna
