#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "examples/char_lm/crew.h"
#include "examples/common/command_line.h"

namespace char_lm {

struct Flags {
  std::optional<std::string> data, out, preset, resume;
  std::string device = "best", dtype, prompt;
  std::optional<std::int64_t> steps, window, pause_at;
  std::optional<std::int64_t> batch;  // Only distributed_lm has this flag.
  std::uint64_t seed = 0;
};

void declare(CLI::App& app, Flags& flags);

/// Reads the text, trains, writes the files, and prints a sample and the loss.
void run(const Flags& flags, Crew& crew);

}  // namespace char_lm
