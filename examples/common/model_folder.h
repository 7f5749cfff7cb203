#pragma once

#include <lacuna/lacuna.h>

#include "examples/common/json_fields.h"

// A model's folder as Hugging Face's transformers reads and writes it.

namespace examples {

/// Passes over what any config.json may hold without changing the logits, and refuses any other unread field.
void refuse_unread(JsonFields& config);

/// Calls read(JsonFields&) on the folder's config.json.
template <class Read>
auto with_config(const std::filesystem::path& folder, const Read& read) {
  require(std::filesystem::is_directory(folder),
          folder.string() + " is not a folder; download the model into one first");
  const std::filesystem::path path = folder / "config.json";
  return with_json(path, [&](const nlohmann::json& root) {
    JsonFields config(path, root);
    auto found = read(config);
    refuse_unread(config);
    return found;
  });
}

/// From one file, or from the shards that an index lists.
lacuna::TensorMap read_weights(const std::filesystem::path& folder);

/// Writes float32 weights, and copies the configuration and the tokenizer from the original folder.
/// Files that are in the way are set aside. If a weight is not finite, nothing is touched.
void write_folder(const lacuna::TensorMap& weights, const std::filesystem::path& original,
                  const std::filesystem::path& folder);

}  // namespace examples
