#pragma once

#include <lacuna/io/safetensors.h>

#include <cstdint>
#include <string_view>

#include "examples/common/files.h"

// A checkpoint holds the flags that decide its run, so that one which resumes cannot differ unnoticed.

namespace examples {

/// Stands for a text among them. It is the same in every build, unlike std::hash: FNV-1a.
inline std::string fingerprint(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : text) hash = (hash ^ byte) * 0x100000001b3;
  return std::to_string(hash);
}

/// Hands on the saved settings, unless one that is given differs.
inline lacuna::Metadata same_settings(const lacuna::Metadata& given, lacuna::Metadata saved,
                                      const std::filesystem::path& checkpoint) {
  for (const auto& [flag, value] : given) {
    require(saved[flag] == value,
            checkpoint.string() + " was trained with another --" + flag + (flag == "data" ? "" : ", " + saved[flag]));
  }
  return saved;
}

}  // namespace examples
