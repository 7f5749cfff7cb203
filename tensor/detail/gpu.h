#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "lacuna/tensor/device.h"

// What the rest of the library needs of a GPU. cuda/runtime.cc provides it, or cuda/absent.cc without CUDA.

namespace lacuna::detail {
namespace gpu {

int device_count();
/// Why device_count() is 0.
std::string why_absent();
/// Whether the machine has NVIDIA's driver, but it does not work with this build.
bool has_broken_driver();
/// An Error if the GPU cannot run this build's kernels. It leaves the thread's current GPU as it was.
void start(int device);
/// 80 for sm_80, 90 for Hopper.
int architecture(int device);
int multiprocessors(int device);
std::size_t total_memory(int device);

/// Makes it the device that this thread's kernels run on.
void select(int device);
/// Null when the device is full.
void* allocate(int device, std::size_t bytes);
void release(int device, void* data);
void fill_bytes(int device, void* data, int byte, std::size_t bytes);
/// The caller may free or change `from` as soon as this returns.
void upload(int device, void* to, const void* from, std::size_t bytes);
/// Synchronises.
void download(int device, void* to, const void* from, std::size_t bytes);
void synchronize(int device);
/// Likewise, but leaves any error for the next synchronisation, and the thread's current GPU as it was.
void wait(int device) noexcept;
/// Keeps the owner until all of the GPU's streams, other libraries' too, have finished the work that they now have.
void release_when_idle(int device, std::shared_ptr<void> owner) noexcept;
CUstream_st* stream(int device);

/// Records the kernels that `work` launches on this thread as a graph, without running them.
std::shared_ptr<void> capture(int device, const std::function<void()>& work);
void replay(int device, void* graph);

/// Nested NVTX ranges, for NVIDIA's profilers.
void begin_range(const char* name);
void end_range();

}  // namespace gpu

/// A family of kernels is a struct of function pointers with two instances, `cpu` and `cuda`. This picks one.
template <class Family>
const Family& kernels(Device device) {
  if (device.is_cpu()) return Family::cpu;
  gpu::select(device.index());
  return Family::cuda;
}

}  // namespace lacuna::detail
