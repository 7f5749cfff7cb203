#pragma once

#include <filesystem>
#include <string>

namespace lacuna {

/// All of a text file or a pipe, as UTF-8 without a byte-order mark. It may be gzipped, and may be UTF-16 if it has
/// that mark. Any other encoding is an Error that gives the first bad byte.
std::string load_text(const std::filesystem::path& path);

}  // namespace lacuna
