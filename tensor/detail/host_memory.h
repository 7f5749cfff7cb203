#pragma once

#include <cstdint>
#include <filesystem>

namespace lacuna::detail {

/// The bytes that this process may take: the least of the machine's memory, its control groups' limits and what is
/// left of its address space. `root` holds /proc and /sys.
int64_t host_memory(const std::filesystem::path& root = "/");

}  // namespace lacuna::detail
