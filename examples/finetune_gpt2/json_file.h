#pragma once

#include <nlohmann/json.hpp>

#include "examples/common/text_file.h"

namespace gpt2 {

/// Calls read(json) on a file, whose name goes into any complaint about its contents.
template <class Read>
auto with_json(const std::filesystem::path& path, const Read& read) {
  try {
    return read(nlohmann::json::parse(examples::read_text(path)));
  } catch (const nlohmann::json::exception& error) {
    throw std::runtime_error(path.string() + ": " + error.what());
  }
}

}  // namespace gpt2
