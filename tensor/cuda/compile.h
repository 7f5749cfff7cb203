#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>
#include <string_view>

// CUDA source that is written while the program runs. It may include "prelude.cuh", whose text is given with it.

namespace lacuna::detail::cuda {

/// Link-time code with a kernel that calls the source's functions.
struct Linkable {
  std::string_view code;
  const char* kernel;
  int most_registers = 0;                  ///< 0 for no limit but the kernel's own.
  std::function<void()> on_start = [] {};  ///< Is called if the work has not been done before. It takes seconds.
};

/// The code for a GPU of this architecture (90 for Hopper). It needs no GPU. Results are kept in the folder
/// LACUNA_CACHE, or else in lacuna/kernels in the user's cache folder, if that can be done.
std::string compile(const std::string& source, const char* prelude, int architecture, const Linkable* into = nullptr);

/// The kernel of that name, for the selected GPU. It stays loaded, since a CUDA graph may hold it.
cudaKernel_t compiled_kernel(std::string source, const char* prelude, const char* name, const Linkable* into = nullptr);

}  // namespace lacuna::detail::cuda
