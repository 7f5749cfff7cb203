#pragma once

#include <cuda_runtime_api.h>

#include <initializer_list>
#include <string_view>

#include "lacuna/sparse/attention/kernels/problem.h"

namespace lacuna::detail::cuda {

struct LinkOptions {
  int most_registers = 0;  ///< 0 if the kernel's launch bounds say.
  int team = 1;            ///< The threads that share a query.
};

/// Links the problem's functions into the kernel of `code` that has the same name as `namesake`, and launches that with
/// the problem and then the arguments.
void launch_linked(std::string_view code, const void* namesake, LinkOptions options, cudaLaunchConfig_t config,
                   const AttentionProblem& problem, std::initializer_list<const void*> arguments);

}  // namespace lacuna::detail::cuda
