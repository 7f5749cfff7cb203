#pragma once

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <iostream>

#include "examples/common/files.h"

namespace examples {

template <class Flags>
void add_common_flags(CLI::App& app, Flags& flags) {
  app.add_option("--seed", flags.seed, "Fixes every random choice")->capture_default_str();
  app.add_option("--device", flags.device, "cpu, cuda, cuda:N or best")->capture_default_str();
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
