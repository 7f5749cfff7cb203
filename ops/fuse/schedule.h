#pragma once

#include <iosfwd>
#include <mutex>
#include <vector>

#include "lacuna/ops/fuse/value.h"

namespace lacuna::detail::fusion {

/// Puts the values in memory, with one kernel for all that share a loop. What lies between them is never stored.
void compute(std::vector<ValuePtr> wanted);

/// Held while a value is computed because someone asks for its address, which several threads may do at once.
std::recursive_mutex& demand_mutex();

/// Where this thread prints its kernels, or null.
std::ostream*& kernel_printer();

}  // namespace lacuna::detail::fusion
