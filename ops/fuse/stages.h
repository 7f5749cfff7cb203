#pragma once

#include <functional>
#include <iosfwd>
#include <mutex>

#include "lacuna/ops/fuse/value.h"

namespace lacuna::detail::fusion {

/// Calls the function with this thread's ops turned into values, and returns those that tensors still stand for. If it
/// throws, the tensors that it has let out still get their values.
std::vector<ValuePtr> trace(const std::function<void()>& function);

/// Puts the values in memory, with one kernel for all that share a loop. What lies between them is never stored.
void compute(std::vector<ValuePtr> wanted);

/// The next of those kernels. It takes values out of `wanted`, and has a store or an accumulate for each, in their
/// order. Those instructions have no data yet.
std::pair<Kernel, std::vector<ValuePtr>> lower_next(std::vector<ValuePtr>& wanted);

/// Held while a value is computed because someone asks for its address, which several threads may do at once.
inline std::recursive_mutex demand_mutex;

/// Where this thread prints its kernels, or null.
inline constinit thread_local std::ostream* kernel_printer = nullptr;

}  // namespace lacuna::detail::fusion
