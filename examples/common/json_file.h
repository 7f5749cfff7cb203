#pragma once

#include <nlohmann/json.hpp>

#include "examples/common/text_file.h"

namespace examples {

/// Copying or printing JSON recurses, so a depth without limit would overflow the stack.
inline bool is_shallow(const nlohmann::json& value, int levels = 100) {
  return !value.is_structured() ||
         (levels > 0 && std::ranges::all_of(value, [&](const auto& inner) { return is_shallow(inner, levels - 1); }));
}

/// Calls read(json) on a file, whose name goes into any complaint about its contents.
template <class Read>
auto with_json(const std::filesystem::path& path, const Read& read) {
  try {
    const nlohmann::json root = nlohmann::json::parse(read_text(path));
    require(root.is_object(), path.string() + " does not hold a JSON object");
    require(is_shallow(root), path.string() + " is nested too deeply");
    return read(root);
  } catch (const nlohmann::json::exception& error) {
    throw std::runtime_error(path.string() + ": " + error.what());
  }
}

}  // namespace examples
