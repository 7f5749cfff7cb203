#pragma once

#include <filesystem>

#include "lacuna/tensor/detail/allocator.h"

namespace lacuna::detail {

/// All of a file or a pipe, which may be gzipped and may be UTF-16, as UTF-8. Its errors leave the file unnamed.
HostVector<char> read_text(const std::filesystem::path& path);

}  // namespace lacuna::detail
