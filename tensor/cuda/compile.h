#pragma once

#include <cuda_runtime_api.h>

#include <string>

// CUDA source that is written while the program runs. It may include "prelude.cuh", whose text is given with it.

namespace lacuna::detail::cuda {

/// The code for a GPU of this architecture (90 for Hopper). It needs no GPU. Results are kept in the folder
/// LACUNA_CACHE, or else in lacuna/kernels in the user's cache folder, if that can be done.
std::string compile(const std::string& source, const char* prelude, int architecture);

/// The kernel of that name, for the selected GPU. It stays loaded, since a CUDA graph may hold it.
cudaKernel_t compiled_kernel(std::string source, const char* prelude, const char* name);

}  // namespace lacuna::detail::cuda
