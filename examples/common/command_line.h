#pragma once

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <string>

// What the examples' main functions share.

namespace examples {

/// `bazel run` changes directory, and says here where the user was.
inline std::filesystem::path users_path(const std::string& path) {
  const char* folder = std::getenv("BUILD_WORKING_DIRECTORY");
  return folder == nullptr ? std::filesystem::path(path) : std::filesystem::path(folder) / path;
}

/// Reads the flags that `declare` lists, and runs. An exception becomes one line and a failing status.
template <class Flags>
int run_main(int argc, char** argv, const char* name, void (*declare)(CLI::App&, Flags&),
             void (*run)(const Flags&)) noexcept {
  try {
    Flags flags;
    CLI::App app("", name);
    declare(app, flags);
    CLI11_PARSE(app, argc, argv);
    run(flags);
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::cerr << name << ": " << error.what() << '\n';
    return EXIT_FAILURE;
  }
}

}  // namespace examples
