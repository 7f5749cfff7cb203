#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "lacuna/tensor/device.h"

// What the rest of the library needs of a GPU, from cuda/runtime.cc. A build without CUDA has only cuda/absent.cc, and
// links without the weak symbols: no Device can name a GPU there, so nothing calls them.

namespace lacuna::detail {
namespace gpu {

int device_count();
/// Why device_count() is 0.
std::string why_absent();
/// Whether the machine has NVIDIA's driver, but it does not work with this build.
bool has_broken_driver();
/// An Error if the GPU cannot run this build's kernels. It leaves the thread's current GPU as it was.
[[gnu::weak]] void start(int device);
/// 80 for sm_80, 90 for Hopper.
[[gnu::weak]] int architecture(int device);
[[gnu::weak]] int multiprocessors(int device);
[[gnu::weak]] std::size_t total_memory(int device);

/// Makes it the device that this thread's kernels run on.
[[gnu::weak]] void select(int device);
/// Null when the device is full.
[[gnu::weak]] void* allocate(int device, std::size_t bytes);
[[gnu::weak]] void release(int device, void* data);
[[gnu::weak]] void fill_bytes(int device, void* data, int byte, std::size_t bytes);
/// The caller may free or change `from` as soon as this returns.
[[gnu::weak]] void upload(int device, void* to, const void* from, std::size_t bytes);
/// Synchronises.
[[gnu::weak]] void download(int device, void* to, const void* from, std::size_t bytes);
[[gnu::weak]] void synchronize(int device);
/// Likewise, but leaves any error for the next synchronisation, and the thread's current GPU as it was.
[[gnu::weak]] void wait(int device) noexcept;
/// Keeps the owner until all of the GPU's streams, other libraries' too, have finished the work that they now have.
[[gnu::weak]] void release_when_idle(int device, std::shared_ptr<void> owner) noexcept;
[[gnu::weak]] CUstream_st* stream(int device);

/// Records the kernels that `work` launches on this thread as a graph, without running them.
[[gnu::weak]] std::shared_ptr<void> capture(int device, const std::function<void()>& work);
[[gnu::weak]] void replay(int device, void* graph);
/// During a capture, this gives the work's kernels a branch that starts here. It returns the branch's end.
[[gnu::weak]] std::shared_ptr<void> branch(const std::function<void()>& work);
/// Later kernels wait for that end.
[[gnu::weak]] void join(void* end);

/// Nested NVTX ranges, for NVIDIA's profilers.
[[gnu::weak]] void begin_range(const char* name);
[[gnu::weak]] void end_range();

}  // namespace gpu

/// A family of kernels is a struct of function pointers with two instances, `cpu` and `cuda`. This picks one.
template <class Family>
const Family& kernels(Device device) {
  if (device.is_cpu()) return Family::cpu;
  gpu::select(device.index());
  return Family::cuda;
}

}  // namespace lacuna::detail
