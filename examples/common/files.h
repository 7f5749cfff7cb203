#pragma once

#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <string>

namespace examples {

inline void require(bool holds, const std::string& message) {
  if (!holds) throw std::runtime_error(message);
}

/// Hands on a loss, or a sum of results. One that is not finite ends the run before anything is written.
inline double unless_diverged(double value) {
  require(std::isfinite(value),
          "the model has diverged: it gives " + std::to_string(value) + ", so nothing was written");
  return value;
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

/// Makes room for a result without destroying an earlier run's: model.safetensors becomes model.1.safetensors.
inline void set_aside(const std::filesystem::path& path) {
  const auto is_taken = [](const auto& name) { return std::filesystem::exists(std::filesystem::symlink_status(name)); };
  if (!is_taken(path)) return;
  std::filesystem::path kept = path;
  for (int number = 1; is_taken(kept); ++number)
    kept.replace_filename(path.stem().string() + '.' + std::to_string(number) + path.extension().string());
  std::filesystem::rename(path, kept);
  std::cout << "Kept the earlier " << path.filename().string() << " as " << kept.string() << '\n';
}

}  // namespace examples
