#pragma once

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string>

namespace examples {

inline void require(bool holds, const std::string& message) {
  if (!holds) throw std::runtime_error(message);
}

/// `bazel run` changes directory, and says here where the user was.
inline std::filesystem::path users_path(const std::string& path) {
  const char* folder = std::getenv("BUILD_WORKING_DIRECTORY");
  return folder == nullptr ? std::filesystem::path(path) : std::filesystem::path(folder) / path;
}

/// Makes the folder, to find out before training whether the results can be kept.
inline std::filesystem::path output_folder(const std::string& given) {
  std::filesystem::path folder = users_path(given);
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  require(!error && access(folder.c_str(), W_OK) == 0, "cannot write into the folder " + folder.string());
  return folder;
}

}  // namespace examples
