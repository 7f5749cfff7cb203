#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace lacuna {

/// All of a text file or a pipe, as UTF-8 without a byte-order mark. It may be gzipped, and may be UTF-16 if it has
/// that mark. Any other encoding is an Error that gives the first bad byte.
std::string load_text(const std::filesystem::path& path);

/// Writes the bytes as they are. If saving fails or is cut short, a file already at the path stays whole.
void save_text(const std::filesystem::path& path, std::string_view text);

}  // namespace lacuna
