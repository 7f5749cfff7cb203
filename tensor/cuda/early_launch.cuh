#pragma once

#include <array>

#include "lacuna/tensor/cuda/launch.cuh"

// On Hopper a kernel may be set up while the one before it still runs, which saves much of the time of a short one.

namespace lacuna::detail::cuda {

// Link-time code is not launched early.
#ifndef LACUNA_LINKED
static_assert(std::ranges::count(std::array{__CUDA_ARCH_LIST__}, 900) == 1,
              "add this file to _HAVE_HOPPER_CODE in rules.bzl");
#endif

/// A kernel that is launched early must call this before it touches memory.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class... Parameters, class... Arguments>
void launch_early(void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks, grid.layers),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = stream(),
                                  .attrs = &early,
                                  .numAttrs = can_launch_early() ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace lacuna::detail::cuda
