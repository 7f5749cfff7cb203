#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "lacuna/tensor/device.h"

// What CUDA kernels' launchers need, each for the device that this thread has selected.

namespace lacuna::detail::cuda {

/// Throws an Error unless the status is success.
void check(cudaError_t status);

int current_device();
inline Device device() { return Device::cuda(current_device()); }
cudaStream_t stream();
int multiprocessor_count();
/// Whether this GPU runs code that can wait for earlier kernels by itself.
bool can_launch_early();
/// Lets the kernel be launched with at least so much dynamic shared memory.
void allow_shared_memory(const void* kernel, int bytes);
/// One kernel of the library's, for asking whether a GPU can run them.
const void* any_kernel();

/// Where a kernel leaves an index that was out of range; the next synchronisation throws it. Until then, optimizers
/// skip their steps.
struct BadIndex {
  int64_t index;
  int64_t size;
  const char* op;                  ///< A host string; null while all is well.
  const char* argument = nullptr;  ///< If set, the fault is not an index but this argument's `probability`.
  double probability = 0;
  const char* fault = nullptr;  ///< If set, it says what is wrong with the query whose number is `index`.
};
BadIndex* bad_index_report();

}  // namespace lacuna::detail::cuda
